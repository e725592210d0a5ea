"""Has transformers continue the start of a text file, with kvring as its cache. Run it twice."""

import sys
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import kvring.transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 1800


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).float()  # suited to a CPU
    cache = kvring.transformers.attach(model)

    text = " ".join(Path(sys.argv[1]).read_text().split())
    prompt = tokenizer(text, truncation=True, max_length=PROMPT_TOKENS, return_tensors="pt")
    start = time.perf_counter()
    output = model.generate(**prompt, do_sample=False, max_new_tokens=8)
    seconds = time.perf_counter() - start
    answer = tokenizer.decode(output[0, prompt.input_ids.shape[1] :])
    print(f"after {seconds:.2f} s it goes on: {answer!r}")
    print(dict(cache.stats))


if __name__ == "__main__":
    main()
