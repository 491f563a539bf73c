---
- name: Make the configuration folder
  ansible.builtin.file:
    path: "{{ doorstep_folder }}"
    state: directory
    mode: "0755"

- name: Read the running stock agent's list of files
  ansible.builtin.script:
    cmd: stock_files.py {{ doorstep_pids.stdout.split() | last | int }}
    executable: python3
  register: doorstep_found
  changed_when: false
  check_mode: false
  when: doorstep_stock_runs and doorstep_stock_files | length == 0

# With no list, the links of an earlier run stay.
- name: Link to the stock agent's files, in its order
  vars:
    doorstep_files: "{{ doorstep_stock_files or doorstep_found.stdout_lines | default([]) | select('match', '/') | list }}"
  when: doorstep_files | length > 0
  block:
    - name: Find the earlier links
      ansible.builtin.find:
        paths: "{{ doorstep_folder }}"
        patterns: 50-stock-*.conf
        file_type: link
      register: doorstep_earlier

    - name: Make the links
      ansible.builtin.file:
        src: "{{ item }}"
        dest: "{{ doorstep_folder }}/50-stock-{{ '%02d' | format(doorstep_index) }}.conf"
        state: link
        follow: false
      loop: "{{ doorstep_files }}"
      loop_control:
        index_var: doorstep_index
      register: doorstep_links

    - name: Remove the links that are left over
      ansible.builtin.file:
        path: "{{ item }}"
        state: absent
      loop: "{{ (doorstep_earlier.files | map(attribute='path') | sort)[doorstep_files | length :] }}"
      register: doorstep_unlinked

- name: Copy the certificates and other files
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /etc/doorstep/
    mode: "0600"
  loop: "{{ doorstep_extra_files }}"
  diff: false

- name: Write Doorstep's own options
  ansible.builtin.template:
    src: options.conf.j2
    dest: "{{ doorstep_folder }}/90-ansible.conf"
    mode: "0600"
  diff: false
  register: doorstep_written

- name: Note a change
  ansible.builtin.set_fact:
    doorstep_changed: "{{ doorstep_changed or [doorstep_links, doorstep_unlinked, doorstep_written] | select('changed') | list | length > 0 }}"
