---
- name: Rehearse on every host, which disturbs no guest
  hosts: "{{ doorstep_hosts | default('doorstep') }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  tags: [rehearse]
  tasks:
    - name: Rehearse
      ansible.builtin.import_role:
        name: doorstep
        tasks_from: rehearse

- name: Take over or upgrade in batches, and stop at the first unhealthy host
  hosts: "{{ doorstep_hosts | default('doorstep') }}"
  become: true
  gather_facts: false
  serial: "{{ doorstep_batches | default([1, '10%']) }}"
  any_errors_fatal: true
  roles:
    - doorstep
