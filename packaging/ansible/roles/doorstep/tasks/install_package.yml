---
- name: Fetch the packages
  ansible.builtin.import_tasks: stage.yml
  vars:
    doorstep_artifacts: "{{ doorstep_packages }}"

# The apt module cannot install two files that depend on each other.
- name: Install the packages  # noqa: command-instead-of-module
  ansible.builtin.command:
    argv: "{{ ['apt-get', 'install', '--simulate' if ansible_check_mode else '--yes', '--allow-downgrades',
      '--no-remove', '-o', 'DPkg::Lock::Timeout=' ~ doorstep_wait] + doorstep_staged }}"
  environment:
    DEBIAN_FRONTEND: noninteractive
    LC_ALL: C
  register: doorstep_installed
  changed_when: doorstep_installed.stdout is search('(?m)^(Setting up|Inst) ')
  check_mode: false
  when: not (ansible_check_mode and doorstep_copied is changed)

- name: Remove a wheel's command and unit, which would hide the package's
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: [/usr/local/bin/doorstep, /etc/systemd/system/doorstep-agent.service]
  register: doorstep_unhidden

- name: Note a change
  ansible.builtin.set_fact:
    doorstep_changed: "{{ [doorstep_copied, doorstep_installed, doorstep_unhidden] | select('changed') | list | length > 0 }}"
