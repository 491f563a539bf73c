---
- name: Purge the packages
  ansible.builtin.apt:
    name: [doorstep, python3-doorstep]
    state: absent
    purge: true
  when: doorstep_method == 'package' and doorstep_present.stat.exists

- name: Remove the current image
  ansible.builtin.command: podman rmi --ignore localhost/doorstep:current
  register: doorstep_untagged
  changed_when: doorstep_untagged.stdout | length > 0
  when: doorstep_in_containers

- name: Remove the account
  ansible.builtin.user:
    name: doorstep
    state: absent
  when: doorstep_method == 'wheel'

- name: Remove the files
  vars:
    doorstep_own_files:
      package: [/opt/doorstep]
      wheel: [/opt/doorstep, /usr/local/bin/doorstep, /etc/systemd/system/doorstep-agent.service]
      container: "{{ ['/usr/local/bin/doorstep', '/etc/systemd/system/doorstep.target'] +
        [doorstep_quadlets ~ '/doorstep-'] | product(doorstep_parts, ['.container', '.container.d']) | map('join') | list }}"
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: "{{ ['/etc/doorstep', '/var/lib/doorstep', '/run/doorstep', doorstep_staging] + doorstep_own_files[doorstep_method] }}"

- name: Have systemd forget the units
  ansible.builtin.systemd_service:
    daemon_reload: true
