"""This package runs inside Neutron's processes. Doorstep's agent never imports it.

| Package    | Runs in                   | Does                                                   |
|------------|---------------------------|--------------------------------------------------------|
| server     | Neutron's server          | Serves the channels API, and delivers it to the hosts  |
| migrations | neutron-db-manage         | Makes the API's tables                                 |
| l2         | neutron-openvswitch-agent | Leaves ports' facts and channels in the local OVSDB    |
"""
