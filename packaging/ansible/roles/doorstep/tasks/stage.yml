---
- name: Require files to install
  ansible.builtin.assert:
    that: doorstep_artifacts | select | list | length > 0
    fail_msg: set {{ 'doorstep_wheel' if doorstep_method == 'wheel' else 'doorstep_packages' }}
    quiet: true

- name: Copy them to the host
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: "{{ doorstep_staging }}/"
    mode: "0644"
  loop: "{{ doorstep_artifacts }}"
  diff: false
  register: doorstep_copied

- name: Note where they are
  ansible.builtin.set_fact:
    doorstep_staged: "{{ doorstep_artifacts | map('basename') | map('regex_replace', '^', doorstep_staging ~ '/') | list }}"
