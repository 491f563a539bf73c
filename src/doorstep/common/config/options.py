"""Define every option that Doorstep reads, by section. The stock agents' options keep their names."""

from typing import Any

from oslo_config import cfg

from doorstep.common.model.policy import Policy, written


def _nova(kind: Any, name: str, **details: Any) -> Any:
    # Neutron's metadata_path extension keeps the same options in [METADATA].
    return kind(name, deprecated_opts=[cfg.DeprecatedOpt(name, group="metadata")], **details)


def _seconds(name: str, default: int | None, meaning: str) -> Any:
    return cfg.IntOpt(name, default=default, min=1, max=86400, help=f"Seconds {meaning}")


def _count(name: str, default: int, meaning: str, least: int = 0, most: int = 1_000_000) -> Any:
    return cfg.IntOpt(name, default=default, min=least, max=most, help=meaning)


def _policy(name: str, meaning: str) -> Any:
    # The model checks the value, as it does for a network or a port.
    return cfg.StrOpt(name, default=written(getattr(Policy(), name)), help=meaning)


OPTIONS: dict[str, list[Any]] = {
    "DEFAULT": [
        cfg.StrOpt(
            "state_path",
            default="/var/lib",
            help="The state folder is `doorstep` below this one, or below `/var/lib/doorstep` if this is not root's.",
        ),
        cfg.BoolOpt("debug", default=False, help="Log each step. Secrets are never logged."),
        _nova(cfg.StrOpt, "nova_metadata_host", default="127.0.0.1", help="Address or name of Nova's API."),
        _nova(cfg.PortOpt, "nova_metadata_port", default=8775, min=1, help="Port of Nova's metadata API."),
        _nova(cfg.StrOpt, "nova_metadata_protocol", default="http", help="`http` or `https`."),
        _nova(cfg.BoolOpt, "nova_metadata_insecure", default=False, help="Do not verify Nova's certificate."),
        _nova(
            cfg.StrOpt,
            "metadata_proxy_shared_secret",
            default="",
            secret=True,
            help="Signs instance IDs. Must equal Nova's `[neutron] metadata_proxy_shared_secret`.",
        ),
        _nova(cfg.StrOpt, "auth_ca_cert", help="CA file that verifies Nova. The system's CAs if unset."),
        _nova(cfg.StrOpt, "nova_client_cert", help="Client certificate to show to Nova."),
        _nova(cfg.StrOpt, "nova_client_priv_key", help="Its key, unless that is in the same file."),
    ],
    "doorstep": [
        cfg.StrOpt("driver", help="`ovn` or `ovs`. If unset, `ovn` where the local OVSDB has `ovn-remote`."),
        cfg.StrOpt(
            "second_shared_secret",
            secret=True,
            help="Tried when Nova refuses `metadata_proxy_shared_secret`. Set it only while you rotate that secret.",
        ),
        cfg.StrOpt("metadata_dir", help="Serve instances from this folder, without Nova."),
        cfg.StrOpt("channels_file", help="Local channel definitions, applied when the file changes."),
        cfg.StrOpt(
            "secrets_dir",
            default="/etc/doorstep/secrets",
            help="Holds the keys, tokens and certificates that channels name, one in each file.",
        ),
        cfg.BoolOpt(
            "trunk_links",
            default=False,
            help="Add subports to `network_data.json`. Instance metadata `doorstep:trunk_links` overrides it.",
        ),
        cfg.StrOpt(
            "subport_identity",
            default="none",
            help="`none`, or `parent` to give a subport its parent's metadata where their projects match.",
        ),
        cfg.ListOpt(
            "nova_endpoints",
            default=[],
            help="Several Nova endpoints, as HOST or HOST:PORT, in place of `nova_metadata_host`.",
        ),
        cfg.StrOpt("nova_tls_server_name", help="The name in Nova's certificate, if not the one dialled."),
        _count("nova_concurrency", 64, "Requests in flight to each Nova address. No project gets them all.", least=1),
        _seconds(
            "nova_check_interval",
            None,
            "between health checks of each Nova address. If unset, 5 while guests boot or ask, and rarely otherwise.",
        ),
        _count("requests_per_second", 100, "Metadata requests a second for each VM. 0 is unlimited."),
        _count("connections_per_port", 128, "Metadata connections for each VM. 0 is unlimited."),
        _count("long_polls_per_port", 16, "Waiting requests for each VM. 0 is unlimited."),
        _count("channel_connections_per_port", 1024, "Connections for each VM and channel port. 0 is unlimited."),
        _count(
            "channel_connections_per_second", 200, "New ones a second for each VM and channel port. 0 is unlimited."
        ),
        _count("access_log_lines_per_second", 10, "Lines of the access log a second for each VM. 0 is unlimited."),
        _count(
            "udp_flows_per_port", 1024, "UDP flows for each VM and channel. A new one replaces the idlest.", least=1
        ),
        _count(
            "max_connections",
            16384,
            "Guest connections on the whole host, if the descriptor limit allows. Channels may use half.",
            least=64,
        ),
        _count("proxy_threads", 1, "HAProxy's threads. Raise it for heavy channels.", least=1, most=64),
        cfg.BoolOpt(
            "report_liveness",
            default=True,
            help="On OVN, show as the metadata agent in `openstack network agent list`.",
        ),
        cfg.BoolOpt(
            "monitor_all",
            default=False,
            help="On OVN, receive every port of the cloud, to spare the database server the conditions.",
        ),
        cfg.BoolOpt(
            "manage_services",
            default=True,
            help="Start HAProxy and the responder. Turn off where they run as services of their own.",
        ),
        cfg.StrOpt("user", help="Runs HAProxy and the responder. `doorstep` if it exists, else `nobody`."),
        cfg.StrOpt(
            "metrics_listen",
            default="127.0.0.1:9469",
            help="HOST:PORT for Prometheus metrics. Empty turns them off.",
        ),
        cfg.StrOpt("access_log", help="A file that gets one line for each request, TCP connection and UDP flow."),
        cfg.StrOpt(
            "ovs_rundir",
            help="Holds the bridges' OpenFlow sockets. If unset: $OVS_RUNDIR, the folder of "
            "`ovsdb_connection`'s socket, or /var/run/openvswitch.",
        ),
    ],
    "metadata_policy": [
        _policy("enabled", "`false` refuses Nova's paths."),
        _policy("refuse_proxied", "Refuse requests that came through a proxy, or that name another host."),
        _policy("hop_limit", "The IP hop limit of replies that carry a secret, up to 64. 0 sets none."),
        _policy("tokens", "Session tokens are `optional`, `required`, or required `after_boot`."),
        _policy("user_data", "User data is served `always`, or only during `boot`."),
        _policy("boot_seconds", "Seconds that a boot lasts."),
        _policy("identity", "Who gets an identity token: `off`, the `vm` itself, or its `containers` too."),
        cfg.ListOpt("enforced", default=[], help="Keys whose value here a network or a port may only tighten."),
        cfg.ListOpt("aliases", default=[], help="Host names that `refuse_proxied` accepts beside the two addresses."),
        cfg.BoolOpt(
            "audit",
            default=False,
            help="Count and log what each guard would stop. Every request then goes through the responder.",
        ),
    ],
    "identity": [
        cfg.StrOpt("issuer", help="The issuer of identity tokens, as `https://NAME:PORT`. If unset, there are none."),
        cfg.StrOpt("issuer_ca", help="CA file that verifies the issuer. The system's CAs if unset."),
        cfg.StrOpt("host_certificate", help="This host's certificate and its key. It may not be in `secrets_dir`."),
        _count("tokens_per_minute", 60, "Requests for an identity token a minute, for each VM. 0 is unlimited."),
    ],
    "inbound": [
        cfg.StrOpt(
            "listen", help="HOST:PORT for the callers of inbound channels, such as `0.0.0.0:9471`. Off if unset."
        ),
        cfg.StrOpt("certificate", help="The listener's certificate and its key. It may not be in `secrets_dir`."),
        cfg.StrOpt("callers_ca", help="CA file that verifies callers."),
    ],
    "ovs": [
        cfg.StrOpt("ovsdb_connection", help="The local OVSDB. If unset, `db.sock` in `ovs_rundir`."),
    ],
    "ovn": [
        cfg.ListOpt(
            "ovn_sb_connection",
            default=[],
            help="The Southbound database's servers. If unset, the local OVSDB's `ovn-remote`.",
        ),
        cfg.StrOpt("ovn_sb_private_key", help="Key for `ssl:` Southbound connections."),
        cfg.StrOpt("ovn_sb_certificate", help="Certificate for `ssl:` Southbound connections."),
        cfg.StrOpt("ovn_sb_ca_cert", help="CA file for `ssl:` Southbound connections."),
        _count(
            "ovsdb_probe_interval",
            60000,
            "Milliseconds of silence before the Southbound connection is probed. 0 never probes.",
            most=86_400_000,
        ),
    ],
    "metadata_haproxy": [
        _seconds("timeout_connect", 30, "to connect to Nova. An attempt gets at most 2, and is repeated."),
        _seconds("timeout_client", 32, "that a guest may leave an answer unread."),
        _seconds("timeout_server", 32, "that Nova may take to answer."),
        _seconds("timeout_http_request", 30, "that a guest may take to send a request."),
        _seconds("timeout_http_keep_alive", 30, "that a guest's connection may stay idle."),
    ],
    "metadata_rate_limiting": [
        cfg.BoolOpt("rate_limit_enabled", default=False, help="Also apply the two limits below to each VM."),
        _seconds("base_window_duration", 10, "in the base window."),
        _count("base_query_rate_limit", 10, "Requests in the base window.", least=1),
        _seconds("burst_window_duration", 10, "in the burst window."),
        _count("burst_query_rate_limit", 10, "Requests in the burst window.", least=1),
    ],
}

# Only `doorstep issuer` reads these, and keystoneauth's options in [neutron] and [nova].
ISSUER_OPTIONS: dict[str, list[Any]] = {
    "issuer": [
        cfg.StrOpt("url", help="Where verifiers find the issuer, as `https://NAME:PORT`. It is each token's `iss`."),
        cfg.StrOpt("listen", default="0.0.0.0:8443", help="HOST:PORT for hosts and verifiers."),
        cfg.StrOpt("certificate", help="The issuer's TLS certificate and its key."),
        cfg.StrOpt("hosts_ca", help="CA file that verifies hosts. Its certificates may speak for the hosts they name."),
        cfg.ListOpt("denied_hosts", default=[], help="Hosts whose certificates are refused."),
        cfg.StrOpt("keys_dir", default="/var/lib/doorstep-issuer", help="The signing keys. A first one is made."),
        _count("rotation_days", 30, "Days for which a key signs. 0 leaves rotation to `--rotate`.", most=3650),
        cfg.StrOpt("placement_file", help="Says where each instance runs, in place of Neutron and Nova."),
        cfg.StrOpt("metrics_listen", default="127.0.0.1:9470", help="HOST:PORT for Prometheus metrics, or empty."),
    ],
}
