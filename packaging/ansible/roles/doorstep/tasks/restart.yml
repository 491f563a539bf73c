---
# The versions also show an upgrade that an earlier run did not finish.
- name: Ask for the installed and the running version
  ansible.builtin.command: "{{ doorstep_command }} {{ item }}"
  loop: [--version, status --json]
  register: doorstep_versions
  changed_when: false
  failed_when: false
  check_mode: false
  when: not doorstep_changed

- name: Restart each service in turn
  ansible.builtin.systemd_service:
    name: doorstep-{{ item }}.service
    state: restarted
    daemon_reload: true
  loop: "{{ doorstep_services }}"
  when: >-
    doorstep_changed or
    ('"' ~ doorstep_versions.results[0].stdout.split() | last ~ '"') not in doorstep_versions.results[1].stdout
