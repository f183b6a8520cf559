-- Lockstep's half of compare.py: lockstep observe.lua WEIGHTS FOLDER CONTEXT BATCH STEPS
-- Saves the ids of each text in FOLDER/texts.json, gpt.lua's batches of FOLDER/train.txt, and the first one's results.
package.path = arg[0]:gsub("[^/]*$", "../train/?.lua;") .. package.path
local Corpus = require("gpt.corpus")
local GPT = require("gpt.model")
local Tokenizer = require("gpt.tokenizer")
local json = require("lockstep.json")
local lk = require("lockstep")
local published = require("gpt.published")

local weights, folder, context, batch, steps = table.unpack(arg)
local tokenizer, seen = Tokenizer.read(weights), {}
for i, text in ipairs(json.read(folder .. "/texts.json")) do
  seen["ids " .. i] = tokenizer:encode(text)
  assert(tokenizer:decode(seen["ids " .. i]:tolist()) == text, "decoding does not give the text back")
end

local corpus = Corpus.read(folder .. "/train.txt", tokenizer, assert(math.tointeger(context)))
local next_starts = corpus:loader(assert(math.tointeger(batch)), 0):epoch()
for step = 1, assert(math.tointeger(steps)) do
  seen["inputs " .. step], seen["targets " .. step] = corpus:batch(assert(next_starts()), "cpu")
end

local model = GPT(published.read_config(weights)):eval()
published.load_weights(model, weights)
seen.logits = lk.no_grad(model, seen["inputs 1"])
seen.loss = lk.nn.functional.cross_entropy(seen.logits:flatten(1, 2), seen["targets 1"]:flatten())
lk.save(folder .. "/seen.safetensors", seen)
