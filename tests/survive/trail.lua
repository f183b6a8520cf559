-- Notes what a script is about to try, where survive.scratch finds it after a crash or a hang.
local file = assert(io.open("trail", "wb"))

return function(text)
  file:seek("set")
  file:write(text, "\0"):flush()
end
