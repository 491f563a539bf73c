"""Code that runs inside Neutron's processes. Doorstep's agent never imports it.

| Package    | Runs in                   | Does                                                   |
|------------|---------------------------|--------------------------------------------------------|
| server     | Neutron's server          | The channels API, and its delivery on both ML2 drivers |
| migrations | neutron-db-manage         | The API's tables                                       |
| l2         | neutron-openvswitch-agent | Leaves ports' facts and channels in the local OVSDB    |
"""
