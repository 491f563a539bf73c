---
- name: Install
  ansible.builtin.include_tasks: install_{{ doorstep_method }}.yml

- name: Make the account that the container runs under
  ansible.builtin.user:
    name: doorstep-issuer
    system: true
    create_home: false
    shell: /usr/sbin/nologin
  when: doorstep_in_containers

- name: Configure and run
  when: not (ansible_check_mode and doorstep_changed)
  block:
    - name: Make the configuration folder
      ansible.builtin.file:
        path: /etc/doorstep
        state: directory
        mode: "0755"

    - name: Copy the certificates and other files
      ansible.builtin.copy:
        src: "{{ item }}"
        dest: /etc/doorstep/
        group: doorstep-issuer
        mode: "0640"
      loop: "{{ doorstep_issuer_files }}"
      diff: false

    - name: Write the options, if they are valid
      ansible.builtin.template:
        src: options.conf.j2
        dest: /etc/doorstep/issuer.conf
        group: doorstep-issuer
        mode: "0640"
        validate: >-
          {{ 'podman run --rm --pull=never --network=none --no-healthcheck --log-driver=none --security-opt=label=disable
          --volume=%s:/issuer.conf:ro --volume=/etc/doorstep:/etc/doorstep:ro '
          ~ doorstep_volumes | map('quote') | map('regex_replace', '^', '--volume=') | join(' ')
          ~ ' localhost/doorstep:current doorstep issuer --check --offline --config-file /issuer.conf'
          if doorstep_in_containers else doorstep_command ~ ' issuer --check --offline --config-file %s' }}
      diff: false
      register: doorstep_written

    - name: Run the issuer, now and at each boot
      ansible.builtin.systemd_service:
        name: doorstep-issuer.service
        daemon_reload: true
        enabled: "{{ omit if doorstep_in_containers else true }}"
        state: "{{ 'restarted' if doorstep_changed or doorstep_written is changed else 'started' }}"

    - name: Wait until it listens
      ansible.builtin.wait_for:
        host: "{{ doorstep_listen[0] | regex_replace('[][]', '') | regex_replace('^(0[.]0[.]0[.]0|::)$', 'localhost') }}"
        port: "{{ doorstep_listen[1] | int }}"
        timeout: "{{ doorstep_wait | int }}"
      vars:
        doorstep_listen: "{{ (doorstep_options.issuer.listen | default('0.0.0.0:8443')).rsplit(':', 1) }}"
