"""These messages pass between the service plugin and the L2 extension on ML2/OVS.

A notice says only that something changed. The host then fetches the present state, so notices may
be repeated or arrive in any order.

| Topic        | Kind   | Method                     | Meaning                                         |
|--------------|--------|----------------------------|-------------------------------------------------|
| NOTICE_TOPIC | fanout | channels_changed()         | A definition or an offer changed                |
| NOTICE_TOPIC | fanout | networks_changed(ids)      | Their open channels, or a policy, changed       |
| NOTICE_TOPIC | fanout | server_started()           | Earlier notices may have been lost              |
| FETCH_TOPIC  | call   | fetch(network_ids,         | {"channels": record, "open": {network: [IDs]},  |
|              |        |       port_ids)            |  "policies": {network or port: record}}         |
"""

VERSION, FETCH_VERSION = "1.0", "1.1"
NOTICE_TOPIC = "doorstep-notices"
FETCH_TOPIC = "doorstep-channels"
