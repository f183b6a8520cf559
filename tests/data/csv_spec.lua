local expect = require("support.expect")
local process = require("support.process")
local lk = require("lockstep")

local function utf16(order, text)
  return ("\u{FEFF}" .. text):gsub(utf8.charpattern, function(character)
    return (order .. "I2"):pack(utf8.codepoint(character))
  end)
end

describe("read_csv", function()
  local folder

  setup(function()
    folder = process.folder()
  end)

  teardown(function()
    local _ <close> = folder
  end)

  local function read(contents, options)
    return lk.data.read_csv(folder.write("table.csv", contents), options)
  end

  for form, contents in pairs({
    plain = "a,é\n1.5,-2\n3,1234.5\n",
    ["a byte-order mark and CRLF"] = "\u{FEFF}a,é\r\n1.5,-2\r\n3,1234.5",
    ["old Mac line ends"] = "a,é\r1.5,-2\r3,1234.5\r",
    ["semicolons and decimal commas"] = "a;é\n1,5;-2\n3;1234,5\n",
    ["thousands"] = "a;é\n1,5;\u{2212}2\n3;1.234,5\n",
    ["spaces between thousands"] = "a;é\n1,5;-2\n3;1\u{202F}234,5\n",
    ["quotes"] = '"a","é"\n"1.5", "-2"\n"3","1,234.5"\n',
    ["quoted decimal commas"] = 'a,é\n"1,5",-2\n3,"1234,5"\n',
    ["tabs in UTF-16"] = utf16("<", "a\té\r\n1,5\t-2\r\n3\t1234,5\r\n"),
    ["big-endian UTF-16"] = utf16(">", "a|é\n1.5|-2\n3|1234.5\n"),
    ["titles and blank rows"] = 'Results for 2024;\n"Two\nlines, 7"\n;\n\na;é\n\n1.5;-2\n;\n3;1234.5\n\n',
    ["empty columns around it"] = "Title,,,\n,a,é,\n,1.5,-2,\n,3,1234.5,\n",
    ["padding and comments"] = "# run 7, 8\n a , é \n +1.5 , -2. \n# more\n 3e0 , 1.2345E+3 \n",
    ["spaces"] = "  a   é\n1.5  -2\n  3 1234.5 \n",
    ["empty rows at the end"] = "a;é\n1.5;-2\n3;1234.5\n;\n;\n",
    ["Excel's first line"] = "sep=;\na;é\n1.5;-2\n3;1234.5\n",
  }) do
    it("reads " .. form, function()
      local values, names = read(contents, { return_header = true })
      assert.same({ { { 1.5, -2 }, { 3, 1234.5 } }, { "a", "é" } }, { values:tolist(), names })
    end)
  end

  it("reads one row or one column, with or without a header", function()
    assert.same({ { 1, 2, 3 } }, read("1,2,3"):tolist())
    assert.same({ { 1.125 }, { 2 } }, read("x\n1.125\n2\n"):tolist())
    assert.same({ { 1, 2 } }, read("x,y\n1,2\n"):tolist())
    assert.is_nil(select(2, read("1.5,2", { return_header = true })))
    expect.equal({ { 0 / 0, -math.huge, math.huge } }, read("NaN,-inf,Infinity"))
  end)

  it("chooses columns, and keeps large integers", function()
    local contents = 'name,id,x\n"Lee, ""A""",9007199254740993,1.0\nB,-1,2\n'
    local values, names = read(contents, { columns = { "x", 2 }, dtype = "int64", return_header = true })
    assert.same({ { { 1, 9007199254740993 }, { 2, -1 } }, { "x", "id" } }, { values:tolist(), names })
  end)

  -- A file, what the error says, and an option that settles it with the values that then result.
  for _, case in ipairs({
    { "1,5\n2,25\n", "row 1: 1,5 is ambiguous", { delimiter = "," }, { { 1, 5 }, { 2, 25 } } },
    { "x\n1\n3\n2,25\n", "row 4: 2,25 is ambiguous", { decimal = "," }, { { 1 }, { 3 }, { 2.25 } } },
    { "a;b\n1;1.250\n", 'row 2: "1.250" in column 2 is ambiguous', { decimal = "," }, { { 1, 1250 } } },
    { 'a,b\n1,"1,250"\n', 'row 2: "1,250" in column 2 is ambiguous', { decimal = "." }, { { 1, 1250 } } },
    { "0,5;1.250\n", 'row 1: "1.250" in column 2 is ambiguous', { decimal = "," }, { { 0.5, 1250 } } },
    { "0,1\n0.5,0.25\n", "row 1: it could be a header or data", { header = 1 }, { { 0.5, 0.25 } } },
    { "1kg,2kg\n3,4\n", "row 1: it could be a header or data", { header = true }, { { 3, 4 } } },
    { "0,1,2\n7,3,5\n", "row 1: it could be a header or data", { header = 1 }, { { 7, 3, 5 } } },
    { "0,1,2\n3,4,5\n", "row 1: it could be a header or data", { header = false }, { { 0, 1, 2 }, { 3, 4, 5 } } },
    { "2023;2024\n7;3\n", "row 1: it could be a header or data", { header = 1 }, { { 7, 3 } } },
    { "t,x\n1,0\n1735689601,2\n", 'row 3: "1735689601" in column 1 would become 1735689600 in float32',
      { dtype = "float64" }, { { 1, 0 }, { 1735689601, 2 } } },
    { "t\n1735689601.25\n", 'row 2: "1735689601.25" in column 1 would', { dtype = "float32" }, { { 1735689600 } } },
    { "-1.735689601000000000e+09", "would become -1735689600", { dtype = "int32" }, { { -1735689601 } } },
    { "a,b\n1,2\n,\n3,4\n", "row 3: it is empty", { missing = 0 }, { { 1, 2 }, { 0, 0 }, { 3, 4 } } },
    { "a,b\n,\n3,4\n", "row 2: it is empty", { missing = 0 }, { { 0, 0 }, { 3, 4 } } },
    { "a;b\n1;2\n;\n3;4\n", "row 3: it is empty", { empty_rows = "skip" }, { { 1, 2 }, { 3, 4 } } },
    { "a,b\n1,2\n,\n", "row 3: it is empty", { missing = 0, empty_rows = "keep" }, { { 1, 2 }, { 0, 0 } } },
    { 'a\n1\n""\n2\n\n3\n\n', "row 3: it is empty", { missing = 0 }, { { 1 }, { 0 }, { 2 }, { 0 }, { 3 } } },
    { "a,b\n?,?\n1,2\n", 'row 2: "?" in column 1 is a missing value', { missing = 0 }, { { 0, 0 }, { 1, 2 } } },
    { "n,b\nAsh,\nElm,2\n", 'row 2: "Ash" in column 1', { missing = 0, columns = { "b" } }, { { 0 }, { 2 } } },
    { "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "a Git LFS pointer" },
    { utf16("<", "1,2,3") .. "\0\xD8", "it begins as UTF-16, but is not from its byte 13" },
    { "1,x,3\n4,5,6\n", 'row 1: "x" in column 2 is not a number', { columns = { 1, 3 } }, { { 1, 3 }, { 4, 6 } } },
    { "a,b\n1,\nNA,2\n", 'row 2: "" in column 2 is a missing value', { missing = -1 }, { { 1, -1 }, { -1, 2 } } },
    { "a,b\n1,5,2,5\n", "row 1: it has 2 fields, but the data in row 2 has 4", { skip_rows = 1 }, { { 1, 5, 2, 5 } } },
    { "Year;2024\n1;2;3\n", 'row 1: "Year" in column 1 is not a number', { skip_rows = 1 }, { { 1, 2, 3 } } },
    { "1e39,1,1\n", "cannot be held in float32", { dtype = "float64" }, { { 1e39, 1, 1 } } },
    { "0,5;2.5\n", 'row 1: "2.5" in column 2 does not have "," as its decimal mark' },
    { "1,2,3\n\n4,5\n", "row 3: it has 2 fields, but the table that begins in row 1 has 3" },
    { "1,2,3\n4,5,6,7\n", "row 2: it has 4 fields" },
    { "a;b\n1;2\nTotal;2\n", 'row 3: "Total" in column 1 is not a number', { summary_rows = "skip" }, { { 1, 2 } } },
    { "1;0x10\n", '"0x10" in column 2 is not a number' },
    { '1;2\n3;"4\n', "row 2: " },
    { "a,b\n", "has no row with a number" },
    { "", "has no row with a number" },
    { "PK\3\4\0\0", "is not text" },
  }) do
    it("refuses to guess: " .. case[2], function()
      expect.raises(function()
        read(case[1])
      end, "csv_spec.lua:", "table.csv", case[2])
      if case[3] then
        assert.same(case[4], read(case[1], case[3]):tolist())
      end
    end)
  end

  it("reads what only resembles a header or a lost digit", function()
    assert.same({ { 1, 2, 3 }, { 7, 5, 9 } }, read("1,2,3\n7,5,9\n"):tolist())
    assert.same({ { 0 }, { 5 } }, read("0\n5\n"):tolist())
    expect.equal(lk.tensor({ { 2 ^ 31, 6.02e23, 1.5e12, 0.123456789012 } }, { dtype = "float32" }),
      read("2147483648,6.02e23,1.5e12,0.123456789012"))
  end)

  it("does not take a summary for data when the labels are left out, nor data for a summary", function()
    local function marks(rows, summary_rows)
      return read("name,mark\n" .. rows, { columns = { "mark" }, summary_rows = summary_rows }):flatten():tolist()
    end
    for rows, row in pairs({
      ["Ash,2\nElm,5\nTOTAL:,7"] = 4,
      ["Total,7\nAsh,2\nElm,5"] = 2,
      ["Ash,2\nElm,5\nWest total,7\nAverage,3.5"] = 4,
      ["Ash,2\nElm,5\nMean,3.5"] = 4,
    }) do
      expect.raises(function() marks(rows) end, ("row %d: "):format(row), "looks like a summary")
      assert.same({ 2, 5 }, marks(rows, "skip"))
    end
    expect.raises(function() marks("Ash,2\nElm,5\n,7") end, "row 4: it has no label and looks like a total")
    assert.same({ 2, 5, 7 }, marks("Ash,2\nElm,5\nTotal,7", "keep"))
    assert.same({ 2, 5, 7 }, marks("Ash,2\nElm,5\nOak,7"))
    assert.same({ 2, 5, 3, 1 }, marks("Shell,2\nTotal,5\nBP,3\nTotal Recall,1"))
    assert.same({ 2, 5, 7 }, marks("average,2\ngood,5\naverage,7"))
  end)

  it("says why the options do not fit the file", function()
    for message, call in pairs({
      ["did you mean 'mass'"] = { "mass,x\n1,2", { columns = { "mas" } } },
      ["two columns are named 'x'"] = { "x,x\n1,2", { columns = { "x" } } },
      ["from 1 to 2, got the number 0"] = { "x,y\n1,2", { columns = { 0 } } },
      ["row 1: the header could be this row or row 2"] = { "mass,size\nkg,m\n1,2", { return_header = true } },
      ['"1.5" in column 1 cannot be held in int64'] = { "1.5", { dtype = "int64" } },
      ["would lose digits in float64"] = { "9007199254740993", { dtype = "float64" } },
      ["row 1: it could be a header"] = { "name,2023,2024\nAsh,7,3", { columns = { 2, 3 } } },
      ['"256" in column 1 cannot be held in uint8'] = { "256", { dtype = "uint8" } },
      ['"nan" in column 1 cannot be held in int32'] = { "nan", { dtype = "int32" } },
    }) do
      expect.raises(function()
        read(call[1], call[2])
      end, message)
    end
  end)
end)
