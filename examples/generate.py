"""Continue a text with GPT-2. It knows nothing of trimtab, and needs a card of about 600 MiB.

`make demo` runs it on a smaller one: first as it is, and then under `trimtab run --page`.
"""

import transformers

MODEL = "openai-community/gpt2"
PROMPT = "The best way to keep a small boat on course is"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to("cuda")
prompt = tokenizer(PROMPT, return_tensors="pt").to("cuda")
output = model.generate(**prompt, max_new_tokens=16, do_sample=False)
print(tokenizer.decode(output[0]))
