"""Check tool calls and conversations against a folder of chat templates.

usage: python -m tools.template_check FOLDER [-v]

FOLDER has .jinja files, such as `models/templates` of llama.cpp. No model is needed. For each one:

  calls     what the template writes for some calls is read back exactly, in pieces of any size
  grammar   the grammar for those tools accepts calls that the parser reads as their schemas demand
  messages  every text of some awkward conversations reaches the prompt, in order
"""

import re
import sys
from pathlib import Path

from minivllm.errors import RequestError
from minivllm.utils.logs import configure_logs
from tests.support import templates

# A template names no end token, so these stand for the ones that such models have.
END_TOKENS = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|eot|end_of_text|END_OF_TURN_TOKEN|role_end|end_of_msg|return|call"
    r"|calls|assistant_end|ifm\|im_end|content_model_end_sampling|tool_response)\|?>"
    r"|<.end.of.sentence.>|<end_of_(?:turn|sentence)>|<seed:eos>|<turn\|>|</assistant>|\[e~\[|<sep>|<SPECIAL_12>"
)


def check(source: str) -> dict[str, str]:
    """Return what went wrong in each check that applies, or "" where nothing did."""
    model = templates.Model(source, sorted(set(END_TOKENS.findall(source))))
    checks = {"messages": templates.check_conversations}
    if re.search("tools|tool_call", source):
        checks |= {"calls": templates.check_calls, "grammar": templates.check_grammar}
    found = {}
    for name, run in checks.items():
        try:
            run(model)
            found[name] = ""
        except (AssertionError, RequestError, ValueError) as error:
            found[name] = f"{type(error).__name__}: {error}"
    return found


def main() -> None:
    if len(sys.argv) < 2 or not (files := sorted(Path(sys.argv[1]).glob("*.jinja"))):
        sys.exit(__doc__)
    configure_logs("info" if "-v" in sys.argv else "error", "text")
    results = {file.stem: check(file.read_text()) for file in files}
    for name in ("calls", "grammar", "messages"):
        outcomes = {stem: found[name] for stem, found in results.items() if name in found}
        print(f"{name}: {list(outcomes.values()).count('')} of {len(outcomes)}")
        for stem, fault in outcomes.items():
            if fault:
                print(f"  {stem}: {fault[:400]!r}")


if __name__ == "__main__":
    main()
