-- Runs busted inside the lockstep program, so that a sanitized build checks the specs too.
-- From the repository's root: build/bin/lockstep tests/run.lua [busted options] [spec files]
package.path = "./tests/?.lua;./tests/?/init.lua;" .. package.path

-- Jobs keep a secret and the prompt's history in the user's home, so the specs get one of their own.
local core, home <close> = require("lockstep.core"), require("support.process").folder()
local cache = os.getenv("XDG_CACHE_HOME") or os.getenv("HOME") and os.getenv("HOME") .. "/.cache"
core.set_variable("XDG_CACHE_HOME", cache or home.path) -- or builds would start from nothing
core.set_variable("HOME", home.path)

require("busted.runner")({ standalone = false })
