-- Types the transcripts of the manual at a terminal, which must then show the same.
local dialogue = require("support.dialogue")
local process = require("support.process")

--- They depend on the processor.
local function without_last_digits(text)
  return (text:gsub("(%.%d%d%d)%d+", "%1"))
end

for _, path in ipairs({ "README.md", "docs/shell.md" }) do
  describe(path, function()
    local page = process.read_file(path)
    for command, screen in page:gmatch("\n```transcript\n%$ ([^\n]*)\n(.-\n)```") do
      it("shows what comes of " .. command, function()
        local name = command:match("%S+%.lua")
        local files = name and { [name] = page:match("```lua\n(%-%- " .. name .. "\n.-)```") }
        local line = command:gsub("%-n %d+", "%0 --device cpu")
        local terminal <close> = dialogue(line, { terminal = true, files = files })
        for prompt, typed in screen:gmatch("%f[^\n%z](%b[]> )([^\n]*)") do
          terminal:expect(prompt)
          terminal:line(typed)
        end
        terminal:status()
        assert.equal(without_last_digits(screen), without_last_digits(terminal:output()))
      end)
    end
  end)
end
