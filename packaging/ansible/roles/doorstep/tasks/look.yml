---
- name: Check the variables
  ansible.builtin.assert:
    that:
      - doorstep_method in ['package', 'wheel', 'container']
      - doorstep_stock_files is not string
    fail_msg: doorstep_method is package, wheel or container, and doorstep_stock_files is a list
    quiet: true

- name: Ask systemd about both agents  # noqa: command-instead-of-module
  ansible.builtin.command:
    argv: [systemctl, show, --property=MainPID, --value, doorstep-agent.service,
           "{{ doorstep_stock_unit if doorstep_stock_service else 'doorstep-agent.service' }}"]
  register: doorstep_pids
  changed_when: false
  check_mode: false

- name: Note which of them run
  ansible.builtin.set_fact:
    doorstep_runs: "{{ doorstep_pids.stdout.split() | first != '0' }}"
    doorstep_stock_runs: "{{ doorstep_stock_service | length > 0 and doorstep_pids.stdout.split() | last != '0' }}"
    doorstep_changed: false
