-- These are the four things that HAProxy's own rules cannot do.
local beat_ms, wait_seconds = tonumber(os.getenv("LEASE_BEAT_MS")), tonumber(os.getenv("LEASE_WAIT_SECONDS"))

local function now()
    local clock = core.now()
    return clock.sec + clock.usec / 1e6
end

-- Delay a request that is over a limit. It is over a second, since the last second's requests linger in a rate.
-- HAProxy 2.6.12 would end an `inspect-delay` as soon as the request was whole.
core.register_action("delay", {"http-req"}, function(txn)
    -- HAProxy calls an action that has yielded again from its start, and refuses a yield after a client has closed.
    local deadline = txn:get_priv() or now() + 1.2
    if now() >= deadline or not txn.req:may_recv() then return act.CONTINUE end
    txn:set_priv(deadline)
    act.wake_time(math.ceil((deadline - now()) * 1000))
    return act.YIELD
end)

-- Put a hop limit in the connection's DSCP, which the switch moves to each reply's hop limit. The mark is never
-- taken off, or a secret that is sent again would leave with the usual limit.
core.register_action("limit_hops", {"http-res"}, function(txn)
    txn:set_tos(tonumber(txn.sf:res_hdr("x-doorstep-hops")) << 2)
end)

-- Hold a channel's new connections and requests while the agent has no lease. It takes a filter, since no action
-- may wait once a client has closed its half or filled the buffer.
local grants = Map.new("grants.map", Map._str)
local Wait = {id = "lease", flags = filter.FLT_CFG_FL_HTX}
Wait.__index = Wait

function Wait:new()
    return setmetatable({}, Wait)
end

function Wait:start_analyze(txn, channel)
    if channel:is_resp() or grants:lookup("unleased/" .. txn:get_var("txn.channel")) then return filter.CONTINUE end
    local beat = txn.f:date(0, "ms") // beat_ms
    if txn.c:table_gpc0(beat, "lease") == 1 or txn.c:table_gpc0(beat - 1, "lease") == 1 then return filter.CONTINUE end
    if not self.since then
        self.since = now()
        txn:set_var("proc.lease_waits", txn:get_var("proc.lease_waits") + 1)
    end
    local waited = now() - self.since
    -- A TCP connection waits on, so that no byte is lost.
    if waited >= wait_seconds and txn.f:method() then
        txn:set_var("txn.gave_up", true)
        return filter.CONTINUE
    end
    -- It looks less often the longer it has waited, so that many of them cost little.
    filter.wake_time(math.min(500, 10 + math.floor(waited * 40)))
    return filter.WAIT
end

core.register_filter("lease", Wait, function(class) return class end)

-- Check a channel's backends only while a local guest may use it, since every host of the cloud has every channel.
-- The agent could not turn the others' checks off before a new worker had begun them.
local checking = {}

local function follow()
    for name, was_on in pairs(checking) do
        local is_on = grants:lookup("checked/" .. name) ~= nil
        for _, server in pairs(is_on ~= was_on and core.backends[name].servers or {}) do
            if is_on then server:check_enable() else server:check_disable() end
            -- The next guest may come days later, and must not be kept from a backend that is down today.
            if not is_on then server:check_force_up() end
        end
        checking[name] = is_on
    end
end

core.register_init(function()
    for name in pairs(core.backends) do
        if name:match("^tcp_%d") or name:match("^http_%d") then checking[name] = "unknown" end
    end
    follow()
end)

core.register_task(function()
    while next(checking) do
        core.msleep(500)
        follow()
    end
end)
