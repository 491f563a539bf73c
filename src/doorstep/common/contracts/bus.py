"""These messages pass between the service plugin and the L2 extension on ML2/OVS.

A notice says only that something changed. The host then fetches the present state, so notices may
be repeated or arrive in any order.

| Topic        | Kind   | Method                     | Meaning                                         |
|--------------|--------|----------------------------|-------------------------------------------------|
| NOTICE_TOPIC | fanout | channels_changed()         | A definition or an offer changed                |
| NOTICE_TOPIC | fanout | networks_changed(ids)      | Their open channels, or a policy, changed       |
| NOTICE_TOPIC | fanout | server_started()           | Earlier notices may have been lost              |
| FETCH_TOPIC  | call   | fetch(network_ids)         | {"channels": record, "open": {network: [IDs]}}  |
| FETCH_TOPIC  | call   | fetch(network_ids,         | The same, and "policies": {ID: record} for      |
|              | (1.1)  |       port_ids)            | each of the networks and ports that has one     |
"""

VERSION = "1.0"
POLICIES_VERSION = "1.1"
NOTICE_TOPIC = "doorstep-notices"
FETCH_TOPIC = "doorstep-channels"
