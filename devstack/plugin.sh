# DevStack sources this at each phase. Add `enable_plugin doorstep URL` to local.conf.

function install_doorstep {
    install_package haproxy
    # The version counts commits, and the agent's libraries need not be Neutron's.
    if [[ $(git -C "$DOORSTEP_DIR" rev-parse --is-shallow-repository) == true ]]; then
        git -C "$DOORSTEP_DIR" fetch --unshallow
    fi
    python3 -m venv "$DOORSTEP_VENV"
    "$DOORSTEP_VENV/bin/pip" install "$DOORSTEP_DIR"
    pip_install "$DOORSTEP_DIR/packaging/neutron"
}

function configure_doorstep {
    sudo install -d -o "$STACK_USER" "$(dirname "$DOORSTEP_CONF")"
    install -m 600 /dev/null "$DOORSTEP_CONF"
    iniset "$DOORSTEP_CONF" DEFAULT nova_metadata_host "$DOORSTEP_NOVA_HOST"
    iniset "$DOORSTEP_CONF" DEFAULT nova_metadata_port "$DOORSTEP_NOVA_PORT"
    iniset "$DOORSTEP_CONF" DEFAULT metadata_proxy_shared_secret "$DOORSTEP_SECRET"
    if [[ -f $NOVA_CONF ]]; then
        iniset "$NOVA_CONF" neutron service_metadata_proxy True
        iniset "$NOVA_CONF" neutron metadata_proxy_shared_secret "$DOORSTEP_SECRET"
    fi
    if is_service_enabled q-svc neutron-api; then
        neutron_service_plugin_class_add doorstep
        iniset "$NEUTRON_CONF" DEFAULT service_plugins "$Q_SERVICE_PLUGIN_CLASSES"
    fi
    if [[ $Q_AGENT == ovn ]]; then
        # DevStack turns this off along with the stock agent, and then networks get no metadata port.
        iniset "/$Q_PLUGIN_CONF_FILE" ovn ovn_metadata_enabled True
    else
        local present
        present=$(iniget "/$Q_PLUGIN_CONF_FILE" agent extensions)
        [[ ,$present, == *,doorstep,* ]] || iniset "/$Q_PLUGIN_CONF_FILE" agent extensions "${present:+$present,}doorstep"
    fi
}

function start_doorstep {
    run_process doorstep "$DOORSTEP_VENV/bin/doorstep agent --config-file $DOORSTEP_CONF" root root
}

function stop_doorstep {
    stop_process doorstep
    if [[ -x $DOORSTEP_VENV/bin/doorstep ]]; then
        sudo "$DOORSTEP_VENV/bin/doorstep" cleanup --config-file "$DOORSTEP_CONF"
    fi
}

if is_service_enabled doorstep; then
    case "$1 ${2:-}" in
    "stack install") install_doorstep ;;
    "stack post-config") configure_doorstep ;;
    "stack extra") start_doorstep ;;
    "unstack "*) stop_doorstep ;;
    "clean "*) sudo rm -rf "$DOORSTEP_VENV" "$DOORSTEP_CONF" ;;
    esac
fi
