---
# docs/ansible.md explains each of these.
doorstep_method: package
doorstep_packages: []
doorstep_wheel: ""
doorstep_pip_arguments: []
doorstep_wheel_needs: [haproxy, iproute2, python3-venv]
doorstep_image: ""
doorstep_volumes: [/etc/neutron:/etc/neutron:ro]

doorstep_stock_service: neutron-ovn-metadata-agent
doorstep_stock_files: []
doorstep_options: {}
doorstep_extra_files: []

doorstep_issuer_options: {}
doorstep_issuer_files: []
doorstep_issuer_volumes: []

doorstep_allow_loss: false
doorstep_wait: 120
doorstep_purge: false
