frontend: exec env PATH="${VIRTUAL_ENV:-.venv}/bin:$PATH" python -m minivllm stage frontend
tokenizer: exec env PATH="${VIRTUAL_ENV:-.venv}/bin:$PATH" python -m minivllm stage tokenizer
scheduler: exec env PATH="${VIRTUAL_ENV:-.venv}/bin:$PATH" python -m minivllm stage scheduler
executor: exec env PATH="${VIRTUAL_ENV:-.venv}/bin:$PATH" python -m minivllm stage executor
detokenizer: exec env PATH="${VIRTUAL_ENV:-.venv}/bin:$PATH" python -m minivllm stage detokenizer
