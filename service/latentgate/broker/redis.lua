-- The operations of transport.py. ARGV holds the key prefix, an operation's name, and its
-- arguments as MessagePack. docs/reliability.md lists the keys.
-- A job's hash stores its formatter as 'reply', its idle timeout as 'patience', its result TTL as
-- 'keep' and its job without the body as 'outline'. A job that an earlier release stored has no
-- 'limit', and counts against no quota.

local prefix, call = ARGV[1], redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local op = {}
local UNBATCHED = '^light:'

local function key(...) return prefix .. table.concat({...}, ':') end

local function post(topic, ids)
  if #ids == 0 then return end
  call('XADD', key(topic), 'MAXLEN', '~', 1000, '*', 'ids', table.concat(ids, ' '))
  call('EXPIRE', key(topic), 60)
end

local function fields(id, ...) return unpack(call('HMGET', key('job', id), ...)) end

local function is_held(lease_token) return fields(lease_token[1], 'holder') == lease_token[2] end

-- Only if `maxmemory-policy` was changed after the start. The other jobs must go on.
local function is_evicted(id) return call('EXISTS', key('job', id)) == 0 end

local function events(id, after, limit)
  local found = call('XRANGE', key('log', id), '0-' .. (after + 1), '+', 'COUNT', limit)
  for i, entry in ipairs(found) do found[i] = entry[2][2] end
  return found
end

local function words(text)
  local found = {}
  for word in (text or ''):gmatch('%S+') do table.insert(found, word) end
  return found
end

local function set_of(list)
  local set = {}
  for _, item in ipairs(list) do set[item] = true end
  return set
end

-- Quotas. A tenant's account has the bytes of each job, and their 'total'. Redis expires a job
-- without telling anyone, so 'expiring' says when to look whether it has.

local function account_of(tenant) return (tenant:gsub(UNBATCHED, '')) end

local function charge(account, id, bytes)
  call('HINCRBY', key('account', account), id, bytes)
  call('HINCRBY', key('account', account), 'total', bytes)
end

local function check_after(account, id, seconds)
  call('ZADD', key('expiring'), now + seconds, account .. ' ' .. id)
end

local function forget(account, id)
  call('UNLINK', key('job', id), key('log', id))
  call('ZREM', key('expiring'), account .. ' ' .. id)
  call('ZREM', key('delivered', account), id)
  local bytes = call('HGET', key('account', account), id)
  if not bytes then return end
  call('HDEL', key('account', account), id)
  if call('HINCRBY', key('account', account), 'total', -bytes) == 0 then
    call('DEL', key('account', account))
  end
end

local function forget_expired()
  for _, entry in ipairs(call('ZRANGE', key('expiring'), '-inf', now, 'BYSCORE', 'LIMIT', 0, 999)) do
    local account, id = entry:match('^(.*) (%S+)$')
    local left = call('PTTL', key('job', id))
    if left == -2 then forget(account, id)
    else check_after(account, id, left == -1 and 60 or (left + 1) / 1000) end
  end
end

local function reserve(account, id, bytes, limit)
  while (call('HGET', key('account', account), 'total') or 0) + bytes > tonumber(limit) do
    local oldest = call('ZRANGE', key('delivered', account), 0, 0)[1]
    if not oldest then return false end
    forget(account, oldest)
  end
  charge(account, id, bytes)
  return true
end

-- Prefix affinity.

local function holders_of_longest(prefixes)
  local holders, longest = {}, 1
  for _, worker in ipairs(call('ZRANGE', key('listed'), now, '+inf', 'BYSCORE')) do
    local held, length = call('ZMSCORE', key('prefixes', worker), unpack(prefixes)), #prefixes
    while length > 0 and not held[length] do length = length - 1 end
    if length > longest then holders, longest = {}, length end
    if length == longest then table.insert(holders, worker) end
  end
  return holders
end

local function record_prefixes(worker, prefixes, most)
  local scored = {}
  for i, hash in ipairs(prefixes) do scored[2 * i - 1], scored[2 * i] = clock[1], hash end
  call('ZADD', key('prefixes', worker), unpack(scored))
  call('ZREMRANGEBYRANK', key('prefixes', worker), 0, -most - 1)
  call('EXPIRE', key('prefixes', worker), 3600)
end

-- The queue.

local function enqueue(id)
  local queue, tenant, since = fields(id, 'queue', 'tenant', 'since')
  call('HSET', key('job', id), 'queued', now)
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
  local result_ttl, tenant, limit = fields(id, 'keep', 'tenant', 'limit')
  call('PEXPIRE', key('job', id), math.ceil(result_ttl * 1000))
  call('PEXPIRE', key('log', id), math.ceil(result_ttl * 1000))
  if limit then check_after(account_of(tenant), id, result_ttl) end
end

local function close(id)
  local queue, tenant, limit = fields(id, 'queue', 'tenant', 'limit')
  drop_lease(id, queue)
  dequeue(id, queue, tenant)
  call('SREM', key('open', queue), id)
  call('ZREM', key('due'), id)
  if call('HEXISTS', key('job', id), 'outline') == 1 then
    if limit then charge(account_of(tenant), id, -call('HSTRLEN', key('job', id), 'job')) end
    call('HDEL', key('job', id), 'job', 'prefixes')
  end
  expire(id)
end

local function release(id, crashed)
  drop_lease(id, fields(id, 'queue'))
  call('HDEL', key('job', id), 'preferred')
  if crashed then call('HINCRBY', key('job', id), 'crashes', 1) end
  enqueue(id)
end

function op.submit(submission, size, quota, not_after)
  local id, queue, tenant, job, formatter, deadline, idle_timeout, result_ttl, job_without_body,
    prefixes = unpack(submission)
  local waiting, admitted_bytes, max_bytes = unpack(quota)
  if now > not_after then return redis.error_reply('ERR the job arrived too late') end
  if call('ZCARD', key('waiting', queue, tenant)) >= waiting then return 'queue_full' end
  forget_expired()
  if not reserve(account_of(tenant), id, size, admitted_bytes) then return 'quota_exceeded' end
  check_after(account_of(tenant), id, result_ttl)
  call('HSET', key('job', id), 'queue', queue, 'tenant', tenant, 'job', job, 'reply', formatter,
    'since', now, 'deadline', now + deadline, 'patience', idle_timeout, 'keep', result_ttl,
    'crashes', 0, 'limit', max_bytes)
  if job_without_body ~= '' then call('HSET', key('job', id), 'outline', job_without_body) end
  if #prefixes > 0 then
    call('HSET', key('job', id), 'prefixes', table.concat(prefixes, ' '),
      'preferred', table.concat(holders_of_longest(prefixes), ' '))
  end
  call('SADD', key('open', queue), id)
  call('ZADD', key('due'), now + math.min(deadline, idle_timeout), id)
  enqueue(id)
  return 'queued'
end

function op.find(id)
  local job_without_body, formatter = fields(id, 'outline', 'reply')
  return formatter and {job_without_body or fields(id, 'job'), formatter}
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

function op.overdue()
  forget_expired()
  return call('ZRANGE', key('due'), '-inf', now, 'BYSCORE')
end

op['end'] = function(id, event)
  if is_evicted(id) then call('ZREM', key('due'), id) end
  if not call('ZSCORE', key('due'), id) then return 0 end
  call('XADD', key('log', id), '0-' .. (call('XLEN', key('log', id)) + 1), 'event', event)
  close(id)
  post('changes', {id})
  return 1
end

function op.mark_delivered(id)
  local tenant, limit = fields(id, 'tenant', 'limit')
  if limit and not call('ZSCORE', key('due'), id) then
    call('ZADD', key('delivered', account_of(tenant)), now, id)
  end
end

function op.erase(id)
  local tenant = fields(id, 'tenant')
  if tenant and not call('ZSCORE', key('due'), id) then forget(account_of(tenant), id) end
end

function op.backlog(queue)
  local held = call('ZCARD', key('leases', queue))
  return {call('SCARD', key('open', queue)) - held, held}
end

local function refusal(id, fingerprint) return fields(id, 'refusal:' .. fingerprint) end

local function is_for(claimant, id, tenant)
  local worker, fingerprint, peers, _, delay, hit_delay, miss_delay = unpack(claimant)
  if refusal(id, fingerprint) then
    for _, peer in ipairs(peers) do
      if not refusal(id, peer) then return false end
    end
  end
  local queued, preferred = fields(id, 'queued', 'preferred')
  preferred = words(preferred)
  if #preferred > 0 then delay = set_of(preferred)[worker] and hit_delay or miss_delay end
  -- The clock may have gone back, as after a failover.
  return tenant:find(UNBATCHED) or math.abs(now - (queued or 0)) >= delay
end

local function next_job(queue, claimant)
  local skip = set_of(claimant[4])
  for _, tenant in ipairs(call('ZRANGE', key('turns', queue), 0, -1)) do
    local waiting = key('waiting', queue, tenant)
    for rank = 0, skip[tenant] and -1 or call('ZCARD', waiting) - 1 do
      local id = call('ZRANGE', waiting, rank, rank)[1]
      if is_for(claimant, id, tenant) then return id, tenant end
    end
  end
end

function op.claim(queue, token, ttl, claimant, max_prefixes)
  local id, tenant = next_job(queue, claimant)
  if not id then return false end
  call('ZADD', key('turns', queue), now, tenant)
  dequeue(id, queue, tenant)
  if is_evicted(id) then
    call('SREM', key('open', queue), id)
    return op.claim(queue, token, ttl, claimant, max_prefixes)
  end
  call('HSET', key('job', id), 'holder', token)
  call('ZADD', key('leases', queue), now + ttl, id)
  local worker, fingerprint, peers = unpack(claimant)
  local job, crashes, prefixes = fields(id, 'job', 'crashes', 'prefixes')
  if prefixes then record_prefixes(worker, words(prefixes), max_prefixes) end
  local refusals = {}
  for _, each in ipairs({fingerprint, unpack(peers)}) do
    if refusal(id, each) then table.insert(refusals, {each, refusal(id, each)}) end
  end
  return {id, job, tonumber(crashes), call('XLEN', key('log', id)), refusals}
end

function op.refuse(lease_token, fingerprint, text)
  if not is_held(lease_token) then return end
  call('HSET', key('job', lease_token[1]), 'refusal:' .. fingerprint, text)
  release(lease_token[1], false)
end

local function extend(lease_token, after, new, last, overflow)
  local id, bytes = lease_token[1], 0
  local holder, tenant, limit, crashes = fields(id, 'holder', 'tenant', 'limit', 'crashes')
  local length = call('XLEN', key('log', id))
  if holder ~= lease_token[2] or after > length then return false end
  for i = length - after + 1, #new do bytes = bytes + #new[i] end
  if limit and not reserve(account_of(tenant), id, bytes, limit) then
    op['end'](id, overflow)
    return false
  end
  for number = length + 1, after + #new do
    call('XADD', key('log', id), '0-' .. number, 'event', new[number - after])
  end
  if crashes ~= '0' then call('HSET', key('job', id), 'crashes', 0) end
  if last then close(id) end
  return true
end

function op.append(batch, overflow)
  local refused, grown = {}, {}
  for _, append in ipairs(batch) do
    local lease_token, after, new, last = unpack(append)
    if extend(lease_token, after, new, last, overflow) then table.insert(grown, lease_token[1])
    else table.insert(refused, lease_token[2]) end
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
  for _, id in ipairs(ids) do
    if is_evicted(id) then
      drop_lease(id, queue)
      call('SREM', key('open', queue), id)
    else
      release(id, true)
    end
  end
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
