---
doorstep_in_containers: "{{ doorstep_method == 'container' }}"
doorstep_command: "{{ '/usr/bin' if doorstep_method == 'package' else '/usr/local/bin' }}/doorstep"
doorstep_unit: "{{ 'doorstep.target' if doorstep_in_containers else 'doorstep-agent.service' }}"
# An operator may have started the package's other two units.
doorstep_units: "{{ doorstep_unit }}{{ ' doorstep-proxy doorstep-responder' if doorstep_method == 'package' else '' }}"
doorstep_parts: [agent, responder, proxy]
doorstep_account: doorstep
doorstep_extra: ""
doorstep_container_extras:
  - { name: doorstep.target, folder: /etc/systemd/system }
  - { name: doorstep, folder: /usr/local/bin, mode: "0755" }
doorstep_services: "{{ doorstep_parts if doorstep_in_containers else ['agent'] }}"
doorstep_systemctl: "{{ 'nsenter -t 1 -m ' if doorstep_in_containers else '' }}systemctl"
doorstep_stock_unit: "{{ doorstep_stock_service | regex_replace('[.]service$', '') }}.service"
doorstep_stock_guard: /etc/systemd/system/{{ doorstep_stock_unit }}.d/doorstep.conf
doorstep_staging: /var/cache/doorstep
doorstep_folder: /etc/doorstep/doorstep.conf.d
doorstep_quadlets: /etc/containers/systemd
