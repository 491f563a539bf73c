"""HAProxy's Lua actions make a request that is over a limit wait, and mark a connection with a hop limit above 1.

`tcp-request inspect-delay` would need no Lua, but HAProxy 2.6.12 ends it once a request is whole.
"""

SCRIPT = b"""\
-- HAProxy calls an action that has yielded again from its start.
local function wait(txn, most_ms, is_polling)
    local clock = core.now()
    local now = clock.sec * 1000 + clock.usec // 1000
    local deadline = txn:get_priv() or now + tonumber(most_ms)
    -- After a client has closed, HAProxy refuses a yield and logs an alert.
    if now >= deadline or not txn.req:may_recv() then
        txn:set_priv(nil)
        return act.CONTINUE
    end
    txn:set_priv(deadline)
    -- A request looks less often the longer it has waited, so that many of them cost little.
    local left = deadline - now
    act.wake_time(is_polling and math.min(left, 250, 10 + (tonumber(most_ms) - left) // 4) or left)
    return act.YIELD
end

core.register_action("delay", {"http-req"}, wait, 1)

core.register_action("await_place", {"http-req"}, function(txn, places, most_ms)
    if txn.c:table_conn_cur(txn:get_var("txn.share"), "places") < tonumber(places) then
        txn:set_priv(nil)
        return act.CONTINUE
    end
    return wait(txn, most_ms, true)
end, 2)

core.register_action("limit_hops", {"http-req"}, function(txn)
    txn:set_tos(tonumber(txn:get_var("req.hops")) << 2)
end, 0)
"""
