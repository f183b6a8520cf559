-- From busted's `it` and `pending`, makes an `it` whose specs count as skipped unless the condition holds.
return function(it, pending, condition, reason)
  return function(name, body)
    if condition then
      return it(name, body) -- a tail call, so that busted reports the spec's own line
    end
    return pending(("%s (%s)"):format(name, reason))
  end
end
