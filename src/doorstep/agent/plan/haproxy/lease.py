"""Hold each new request, and each new TCP connection, while the agent has no lease.

It takes a filter, since HAProxy lets no action wait once a client has closed its half or filled the buffer.
"""

from doorstep.agent.plan.haproxy.syntax import section
from doorstep.common.contracts.lease import BEAT_SECONDS, LEASE_SECONDS, TABLE, WAIT_SECONDS

WAIT = "filter lua.lease"
# A request meets this condition if it has waited in vain. A TCP connection waits on, so that no byte is lost.
HAS_GIVEN_UP = "{ var(txn.gave_up) -m found }"
SECTION = section(
    f"backend {TABLE}", [f"stick-table type string size 16 expire {LEASE_SECONDS * 1000:.0f}ms store gpc0"]
)

SCRIPT = f"""
local function has_lease(txn)
    local beat = txn.f:date(0, "ms") // {BEAT_SECONDS * 1000:.0f}
    return txn.c:table_gpc0(beat, "{TABLE}") == 1 or txn.c:table_gpc0(beat - 1, "{TABLE}") == 1
end

local Wait = {{id = "lease", flags = filter.FLT_CFG_FL_HTX}}
Wait.__index = Wait

function Wait:new()
    return setmetatable({{}}, Wait)
end

function Wait:start_analyze(txn, channel)
    if channel:is_resp() or txn:get_var("sess.unleased") or has_lease(txn) then return filter.CONTINUE end
    if not self.since then
        self.since = now()
        txn:set_var("proc.lease_waits", (txn:get_var("proc.lease_waits") or 0) + 1)
    end
    local waited = now() - self.since
    if waited >= {WAIT_SECONDS} and txn.f:method() then
        txn:set_var("txn.gave_up", true)
        return filter.CONTINUE
    end
    -- It looks less often the longer it has waited, so that many of them cost little.
    filter.wake_time(math.min(500, 10 + math.floor(waited * 40)))
    return filter.WAIT
end

core.register_filter("lease", Wait, function(class) return class end)
""".encode()
