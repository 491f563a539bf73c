---
- name: Hand the guests back to the stock agent, in batches
  hosts: "{{ doorstep_hosts | default('doorstep') }}"
  become: true
  gather_facts: false
  serial: "{{ doorstep_batches | default([1, '10%']) }}"
  any_errors_fatal: true
  tasks:
    - name: Roll back
      ansible.builtin.import_role:
        name: doorstep
        tasks_from: rollback
