---@param bytes integer
---@return string
return function(bytes)
  for power, unit in ipairs({ "B", "KiB", "MiB" }) do
    if bytes < 1024 ^ power then
      return (power == 1 and "%.0f %s" or "%.1f %s"):format(bytes / 1024 ^ (power - 1), unit)
    end
  end
  return ("%.1f GiB"):format(bytes / 1024 ^ 3)
end
