"""HAProxy's Lua actions, which make a request wait. Only a request that is over a limit runs one.

`tcp-request inspect-delay` would need no Lua, but HAProxy 2.6.12 ends it once a request is whole.
"""

SCRIPT = b"""\
-- HAProxy calls an action that has yielded again from its start.
local function wait(txn, most_ms, step_ms)
    local clock = core.now()
    local now = clock.sec * 1000 + clock.usec // 1000
    local deadline = txn:get_priv() or now + tonumber(most_ms)
    -- After a client has closed, HAProxy refuses a yield and logs an alert.
    if now >= deadline or not txn.req:may_recv() then
        txn:set_priv(nil)
        return act.CONTINUE
    end
    txn:set_priv(deadline)
    act.wake_time(math.min(deadline - now, step_ms or math.maxinteger))
    return act.YIELD
end

core.register_action("delay", {"http-req"}, wait, 1)
"""
