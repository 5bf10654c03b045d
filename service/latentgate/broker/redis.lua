-- The operations of transport.py. ARGV holds the key prefix, an operation's name, and its
-- arguments as MessagePack. docs/reliability.md lists the keys.
-- A job's hash stores its formatter as 'reply', its idle timeout as 'patience', its result TTL as
-- 'keep' and its job without files as 'outline'.

local prefix, call = ARGV[1], redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local op = {}

local function key(...) return prefix .. table.concat({...}, ':') end

local function post(topic, ids)
  if #ids == 0 then return end
  call('XADD', key(topic), 'MAXLEN', '~', 1000, '*', 'ids', table.concat(ids, ' '))
  call('EXPIRE', key(topic), 60)
end

local function fields(id, ...) return unpack(call('HMGET', key('job', id), ...)) end

local function is_held(lease_token) return fields(lease_token[1], 'holder') == lease_token[2] end

local function events(id, after, limit)
  local found = call('XRANGE', key('log', id), '0-' .. (after + 1), '+', 'COUNT', limit)
  for i, entry in ipairs(found) do found[i] = entry[2][2] end
  return found
end

local function enqueue(id)
  local queue, tenant, since = fields(id, 'queue', 'tenant', 'since')
  call('ZADD', key('waiting', queue, tenant), since, id)
  call('ZADD', key('turns', queue), 'NX', now, tenant)
  post('arrivals:' .. queue, {id})
end

local function drop_lease(id, queue)
  call('HDEL', key('job', id), 'holder')
  call('ZREM', key('leases', queue), id)
end

local function dequeue(id, queue, tenant)
  call('ZREM', key('waiting', queue, tenant), id)
  if call('EXISTS', key('waiting', queue, tenant)) == 0 then
    call('ZREM', key('turns', queue), tenant)
  end
end

local function expire(id)
  local result_ttl = math.ceil(fields(id, 'keep') * 1000)
  call('PEXPIRE', key('job', id), result_ttl)
  call('PEXPIRE', key('log', id), result_ttl)
end

local function close(id)
  local queue, tenant = fields(id, 'queue', 'tenant')
  drop_lease(id, queue)
  dequeue(id, queue, tenant)
  call('SREM', key('open', queue), id)
  call('ZREM', key('due'), id)
  expire(id)
end

local function release(id, crashed)
  drop_lease(id, fields(id, 'queue'))
  if crashed then call('HINCRBY', key('job', id), 'crashes', 1) end
  enqueue(id)
end

function op.submit(submission, limit)
  local id, queue, tenant, job, formatter, deadline, idle_timeout, result_ttl, job_without_files =
    unpack(submission)
  if call('ZCARD', key('waiting', queue, tenant)) >= limit then return 0 end
  call('HSET', key('job', id), 'queue', queue, 'tenant', tenant, 'job', job, 'reply', formatter,
    'since', now, 'deadline', now + deadline, 'patience', idle_timeout, 'keep', result_ttl,
    'crashes', 0)
  if job_without_files ~= '' then call('HSET', key('job', id), 'outline', job_without_files) end
  call('SADD', key('open', queue), id)
  call('ZADD', key('due'), now + math.min(deadline, idle_timeout), id)
  enqueue(id)
  return 1
end

function op.find(id)
  local job_without_files, formatter = fields(id, 'outline', 'reply')
  return formatter and {job_without_files or fields(id, 'job'), formatter}
end

function op.read(cursors, limit)
  for i, cursor in ipairs(cursors) do
    cursors[i] = call('EXISTS', key('job', cursor[1])) == 1 and events(cursor[1], cursor[2], limit)
  end
  return cursors
end

function op.latest(id)
  local entry = call('XREVRANGE', key('log', id), '+', '-', 'COUNT', 1)[1]
  return entry and entry[2][2]
end

function op.touch(ids)
  for _, id in ipairs(ids) do
    local deadline, idle_timeout = fields(id, 'deadline', 'patience')
    if call('ZSCORE', key('due'), id) then
      call('ZADD', key('due'), math.min(deadline, now + idle_timeout), id)
    elseif deadline then
      expire(id)
    end
  end
end

function op.overdue() return call('ZRANGE', key('due'), '-inf', now, 'BYSCORE') end

op['end'] = function(id, event)
  if not call('ZSCORE', key('due'), id) then return 0 end
  call('XADD', key('log', id), '0-' .. (call('XLEN', key('log', id)) + 1), 'event', event)
  close(id)
  post('changes', {id})
  return 1
end

function op.erase(id)
  if not call('ZSCORE', key('due'), id) then call('DEL', key('job', id), key('log', id)) end
end

function op.backlog(queue)
  local held = call('ZCARD', key('leases', queue))
  return {call('SCARD', key('open', queue)) - held, held}
end

local function next_tenant(queue, start)
  for _, tenant in ipairs(call('ZRANGE', key('turns', queue), 0, start == '' and 0 or -1)) do
    if tenant:sub(1, #start) == start then return tenant end
  end
end

function op.claim(queue, token, ttl, start)
  local tenant = next_tenant(queue, start)
  if not tenant then return false end
  local id = call('ZRANGE', key('waiting', queue, tenant), 0, 0)[1]
  call('ZADD', key('turns', queue), now, tenant)
  dequeue(id, queue, tenant)
  call('HSET', key('job', id), 'holder', token)
  call('ZADD', key('leases', queue), now + ttl, id)
  local job, crashes = fields(id, 'job', 'crashes')
  return {id, job, tonumber(crashes), call('XLEN', key('log', id))}
end

function op.append(batch)
  local refused, grown = {}, {}
  for _, append in ipairs(batch) do
    local lease_token, after, new, last = unpack(append)
    local id = lease_token[1]
    local length = call('XLEN', key('log', id))
    if is_held(lease_token) and after <= length then
      for number = length + 1, after + #new do
        call('XADD', key('log', id), '0-' .. number, 'event', new[number - after])
      end
      if fields(id, 'crashes') ~= '0' then call('HSET', key('job', id), 'crashes', 0) end
      if last then close(id) end
      table.insert(grown, id)
    else
      table.insert(refused, lease_token[2])
    end
  end
  post('changes', grown)
  return refused
end

function op.renew(lease_tokens, ttl)
  local refused = {}
  for _, lease_token in ipairs(lease_tokens) do
    if is_held(lease_token) then
      call('ZADD', key('leases', (fields(lease_token[1], 'queue'))), now + ttl, lease_token[1])
    else
      table.insert(refused, lease_token[2])
    end
  end
  return refused
end

function op.release(lease_tokens, crashed)
  for _, lease_token in ipairs(lease_tokens) do
    if is_held(lease_token) then release(lease_token[1], crashed) end
  end
end

function op.requeue_expired(queue)
  local ids = call('ZRANGE', key('leases', queue), '-inf', now, 'BYSCORE')
  for _, id in ipairs(ids) do release(id, true) end
  return #ids
end

function op.announce(worker, heartbeat, ttl)
  call('HSET', key('workers'), worker, heartbeat)
  call('ZADD', key('listed'), now + ttl, worker)
end

function op.workers()
  for _, worker in ipairs(call('ZRANGE', key('listed'), '-inf', now, 'BYSCORE')) do
    call('HDEL', key('workers'), worker)
    call('ZREM', key('listed'), worker)
  end
  return call('HVALS', key('workers'))
end

return op[ARGV[2]](unpack(cmsgpack.unpack(ARGV[3])))
