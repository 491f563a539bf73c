---
- name: Require an image
  ansible.builtin.assert:
    that: doorstep_image | length > 0
    fail_msg: set doorstep_image
    quiet: true

- name: Ask for the current image
  ansible.builtin.command: podman images --quiet --no-trunc localhost/doorstep:current
  register: doorstep_current
  changed_when: false
  check_mode: false

- name: Pull the image
  ansible.builtin.command:
    argv: [podman, pull, --quiet, "{{ doorstep_image }}"]
  register: doorstep_pulled
  changed_when: doorstep_pulled.stdout not in doorstep_current.stdout

- name: Make it the current one  # noqa: no-handler
  ansible.builtin.command:
    argv: [podman, tag, "{{ doorstep_pulled.stdout }}", localhost/doorstep:current]
  changed_when: true
  when: doorstep_pulled is changed

- name: Make the folders for the volumes' lists
  ansible.builtin.file:
    path: "{{ doorstep_quadlets }}/doorstep-{{ item }}.container.d"
    state: directory
    mode: "0755"
  loop: "{{ doorstep_parts }}"

- name: List the volumes
  ansible.builtin.copy:
    dest: "{{ doorstep_quadlets }}/doorstep-{{ item }}.container.d/volumes.conf"
    content: |
      [Container]
      {% for volume in doorstep_volumes %}
      Volume={{ volume }}
      {% endfor %}
    mode: "0644"
  loop: "{{ doorstep_parts }}"
  register: doorstep_listed

- name: Install the quadlets
  ansible.builtin.copy:
    src: container/doorstep-{{ item }}.container
    dest: "{{ doorstep_quadlets }}/"
    mode: "0644"
  loop: "{{ doorstep_parts }}"
  register: doorstep_copied

- name: Install their target and the command
  ansible.builtin.copy:
    src: container/{{ item.name }}
    dest: "{{ item.folder }}/{{ item.name }}"
    mode: "{{ item.mode | default('0644') }}"
  loop: "{{ doorstep_container_extras }}"
  register: doorstep_added

- name: Have systemd read them
  ansible.builtin.systemd_service:
    daemon_reload: true

- name: Note a change
  ansible.builtin.set_fact:
    doorstep_changed: "{{ [doorstep_pulled, doorstep_listed, doorstep_copied, doorstep_added] | select('changed') | list | length > 0 }}"
