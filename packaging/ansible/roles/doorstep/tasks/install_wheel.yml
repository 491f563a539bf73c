---
- name: Fetch the wheel
  ansible.builtin.import_tasks: stage.yml
  vars:
    doorstep_artifacts: ["{{ doorstep_wheel }}"]

- name: Install what the wheel needs
  ansible.builtin.package:
    name: "{{ doorstep_wheel_needs }}"

- name: Make the account
  ansible.builtin.user:
    name: "{{ doorstep_account }}"
    system: true
    create_home: false
    shell: /usr/sbin/nologin

- name: Make the environment
  ansible.builtin.command:
    cmd: python3 -m venv /opt/doorstep
    creates: /opt/doorstep/bin/pip

- name: Install the wheel
  ansible.builtin.command:
    argv: "{{ ['/opt/doorstep/bin/pip', 'install'] + doorstep_pip_arguments + [doorstep_staged[0] ~ doorstep_extra] }}"
  register: doorstep_installed
  changed_when: "'Successfully installed' in doorstep_installed.stdout"

- name: Install the command and the unit
  when: not (ansible_check_mode and doorstep_copied is changed)
  block:
    - name: Link to the command
      ansible.builtin.file:
        src: /opt/doorstep/bin/doorstep
        dest: "{{ doorstep_command }}"
        state: link

    - name: Copy the unit
      ansible.builtin.copy:
        src: /opt/doorstep/share/doorstep/systemd/doorstep-{{ doorstep_parts[0] }}.service
        dest: /etc/systemd/system/doorstep-{{ doorstep_parts[0] }}.service
        remote_src: true
        mode: "0644"
      register: doorstep_unit_copied

- name: Note a change
  ansible.builtin.set_fact:
    doorstep_changed: "{{ [doorstep_copied, doorstep_installed, doorstep_unit_copied] | select('changed') | list | length > 0 }}"
