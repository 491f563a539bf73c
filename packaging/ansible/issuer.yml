---
- name: Install or upgrade the issuers of identity tokens, one at a time
  hosts: "{{ doorstep_hosts | default('doorstep_issuers') }}"
  become: true
  gather_facts: false
  serial: 1
  any_errors_fatal: true
  tasks:
    - name: Run the issuer
      ansible.builtin.import_role:
        name: doorstep
        tasks_from: issuer
        vars_from: issuer
