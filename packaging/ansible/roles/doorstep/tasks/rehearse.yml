---
- name: Look at the host
  ansible.builtin.import_tasks: look.yml

# An upgrade restarts the agent, so a host that Doorstep serves waits for its batch.
- name: Install and rehearse where Doorstep does not serve yet
  when: doorstep_stock_runs or not doorstep_runs
  block:
    - name: Install and configure
      ansible.builtin.include_tasks: prepare.yml

    - name: Rehearse
      ansible.builtin.command: "{{ doorstep_command }} rehearse --json"
      register: doorstep_rehearsal
      changed_when: false
      check_mode: false
      failed_when: >-
        doorstep_rehearsal.rc != 0 and not (doorstep_allow_loss | bool and doorstep_rehearsal.stdout | length > 0
        and (doorstep_rehearsal.stdout | from_json).troubles | length == 0)
      when: not (ansible_check_mode and doorstep_changed)
