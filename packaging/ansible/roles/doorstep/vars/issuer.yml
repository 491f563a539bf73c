---
doorstep_in_containers: "{{ doorstep_method == 'container' }}"
doorstep_command: "{{ '/usr/bin' if doorstep_method == 'package' else '/usr/local/bin' }}/doorstep"
doorstep_parts: [issuer]
doorstep_account: doorstep-issuer
doorstep_extra: "[issuer]"
doorstep_wheel_needs: [python3-venv]
doorstep_container_extras: []
doorstep_volumes: "{{ doorstep_issuer_volumes }}"
doorstep_options: "{{ doorstep_issuer_options }}"
doorstep_staging: /var/cache/doorstep
doorstep_quadlets: /etc/containers/systemd
