"""Run a backend's health checks only while there is a reason, since every host of the cloud makes them.

HAProxy's own script turns them on and off, so that this needs no reload and goes on while the agent is stopped.
"""

from collections.abc import Iterable

from doorstep.common.config.settings import Settings
from doorstep.common.contracts import paths
from doorstep.common.contracts.proxy import CHECK_SECONDS, REST_SECONDS

_STEADY = "checked/"

SCRIPT = f"""
local steady = Map.new("{paths.GRANTS_MAP}", Map._str)
local checking, awake_until = {{}}, 0

local function now()
    local clock = core.now()
    return clock.sec + clock.usec / 1e6
end

local function set_checks(name, is_on)
    checking[name] = is_on
    for _, server in pairs(core.backends[name].servers) do
        if is_on then server:check_enable() else server:check_disable() end
        -- A channel's next guest may come days later, and must not be kept from a backend that is down today.
        if not is_on and name ~= "nova" then server:check_force_up() end
    end
end

local function follow()
    for name, was_on in pairs(checking) do
        local is_on = steady:lookup("{_STEADY}" .. name) ~= nil or (name == "nova" and now() < awake_until)
        if is_on ~= was_on then set_checks(name, is_on) end
    end
end

local function wake(seconds)
    awake_until = math.max(awake_until, now() + seconds)
end

-- The agent's own questions come through nova_again, and are no reason to check.
local function guests_requests()
    local asked = core.backends.nova:get_stats().stot + core.backends.trunks:get_stats().stot
    return asked - core.frontends.nova_again:get_stats().req_tot
end

core.register_init(function()
    for name, backend in pairs(core.backends) do
        if backend.servers.nova0 or backend.servers.backend0 then checking[name] = "unknown" end
    end
    wake({CHECK_SECONDS})
    follow()
end)

core.register_task(function()
    local addresses, requests = 0, 0
    while checking.nova ~= nil and core.backends.nova.servers["nova" .. addresses] do addresses = addresses + 1 end
    while true do
        core.msleep(500)
        if addresses > 0 then
            local before = requests
            requests = guests_requests()
            if requests ~= before then wake({2 * CHECK_SECONDS}) end
            -- This lasts for one check of each address.
            if now() > awake_until + addresses * {REST_SECONDS} - {CHECK_SECONDS} then wake({CHECK_SECONDS}) end
        end
        follow()
    end
end)

core.register_cli({{"check", "nova"}}, "check nova <seconds> : check Nova for this long", function(_, _, _, seconds)
    wake(tonumber(seconds))
    follow()
end)

-- HAProxy's statistics leave out the last result of a check that is turned off.
core.register_cli({{"show", "nova"}}, "show nova : show the last result of each check of Nova", function(applet)
    local lines = ""
    for name, server in pairs(core.backends.nova.servers) do
        server:check_enable()
        local row = server:get_stats()
        if not checking.nova then server:check_disable() end
        lines = lines .. name .. " " .. (row.last_chk ~= "" and row.last_chk or row.check_desc or "") .. "\\n"
    end
    applet:send(lines)
end)
""".encode()


def steady_entries(settings: Settings, used_channels: Iterable[str]) -> dict[str, str]:
    """Return an entry of the grants map for each backend that is checked all the time."""
    nova = ["nova"] if settings.nova.check_interval else []
    return {f"{_STEADY}{name}": "always" for name in (*nova, *used_channels)}
