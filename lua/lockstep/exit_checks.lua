--- The checks to run once a script has ended well and its collectives are over. One that raises fails the job.
---@type fun()[]
return {}
