---
- name: Install
  ansible.builtin.include_tasks: install_{{ doorstep_method }}.yml

- name: Configure
  ansible.builtin.import_tasks: configure.yml

- name: Check the configuration
  ansible.builtin.command: "{{ doorstep_command }} check"
  changed_when: false
  check_mode: false
  when: not (ansible_check_mode and doorstep_changed)

- name: Note that the host is prepared
  ansible.builtin.set_fact:
    doorstep_prepared: true
