---
- name: Look at the host
  ansible.builtin.import_tasks: look.yml

- name: Look for the command
  ansible.builtin.stat:
    path: "{{ doorstep_command }}"
  register: doorstep_present

- name: Let the stock agent start again
  ansible.builtin.file:
    path: "{{ doorstep_stock_guard }}"
    state: absent
  register: doorstep_guard
  when: doorstep_stock_service | length > 0

- name: Have systemd notice  # noqa: no-handler
  ansible.builtin.systemd_service:
    daemon_reload: true
  when: doorstep_guard is changed

- name: Hand the guests back
  when: doorstep_present.stat.exists and (doorstep_runs or (doorstep_stock_service | length > 0 and not doorstep_stock_runs))
  block:
    - name: Say what a real run would do
      ansible.builtin.debug:
        msg: Doorstep would be rolled back
      changed_when: true
      when: ansible_check_mode

    - name: Roll back
      vars:
        doorstep_start: "{{ doorstep_systemctl }} enable --now {{ doorstep_stock_unit | quote }}"
      ansible.builtin.command: >-
        {{ doorstep_command }} rollback --wait {{ doorstep_wait | int }}
        {{ '--start ' ~ doorstep_start | quote if doorstep_stock_service else '' }}
        --stop {{ (doorstep_systemctl ~ ' disable --now ' ~ doorstep_units) | quote }}
      changed_when: true

- name: Remove Doorstep
  ansible.builtin.include_tasks: purge.yml
  when: doorstep_purge | bool
