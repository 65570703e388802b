"""Count the schemas of JSON-Schema-Test-Suite that are accepted, and what their grammars let by.

    python -m tools.schema_check PATH/JSON-Schema-Test-Suite/tests/draft2020-12

The exit status is 1 if a strict schema lets an invalid instance through.
"""

import argparse
import itertools
import json
import math
import sys
from collections import Counter
from pathlib import Path

import llguidance

from minivllm.errors import RequestError
from minivllm.tokenizer.schemas import enforceable, json_rule
from minivllm.utils.logs import configure_logs
from minivllm.wire.messages import Schema

MAX_SPELLINGS = 200
DIALECTS = {f"draft{n}": f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 6, 7)}


class Bytes:
    """A tokenizer with a token for each byte, so that no model is needed."""

    tokens = (*(bytes([byte]) for byte in range(256)), b"\xff<end>")
    eos_token_id = 256
    bos_token_id = None
    special_token_ids = (256,)

    def __call__(self, text):
        return list(text.encode() if isinstance(text, str) else text)


VOCABULARY = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))


class Grammar:
    def __init__(self, schema):
        rule = f"start: {json_rule(schema)}"
        self.matcher = llguidance.LLMatcher(VOCABULARY, rule, log_level=0)
        if self.matcher.is_error():
            raise ValueError(self.matcher.get_error())

    def accepts_text(self, text):
        matcher = self.matcher.deep_copy()
        tokens = list(text.encode(errors="surrogatepass"))
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def accepts(self, instance):
        """A grammar fixes the order of keys, so try the others too."""
        texts = (json.dumps(each, ensure_ascii=False) for each in _orders(instance))
        return any(map(self.accepts_text, texts))


def _orders(value):
    if isinstance(value, dict):
        found = (
            dict(zip(keys, values, strict=True))
            for keys in itertools.permutations(value)
            for values in itertools.product(*(_orders(value[key]) for key in keys))
        )
    elif isinstance(value, list):
        found = map(list, itertools.product(*map(_orders, value)))
    else:
        whole = isinstance(value, float) and math.isfinite(value) and value.is_integer()
        found = [value, int(value)] if whole else [value]
    return list(itertools.islice(found, MAX_SPELLINGS))


def check(case, strict, counts, verbose):
    """Return the descriptions of the invalid instances that got through."""
    try:
        grammar = Grammar(enforceable(Schema(json.dumps(case["schema"]), strict)))
    except RequestError as error:
        if verbose:
            print(f"refused: {case['description']}: {error}")
        return []
    counts["schemas accepted"] += 1
    leaks = []
    for test in case["tests"]:
        kind = "valid" if test["valid"] else "invalid"
        accepted = grammar.accepts(test["data"])
        counts[f"{kind} instances"] += 1
        counts[f"{kind} let through"] += accepted
        if accepted and not test["valid"]:
            leaks.append(f"{case['description']}: {test['description']}")
        elif verbose and test["valid"] and not accepted:
            print(f"stopped: {case['description']}: {test['description']}")
    return leaks


def read_cases(folder):
    cases = [
        case for path in sorted(folder.glob("*.json")) for case in json.loads(path.read_bytes())
    ]
    for case in cases:  # the older drafts' schemas do not name their draft
        if folder.name in DIALECTS and isinstance(case["schema"], dict):
            case["schema"].setdefault("$schema", DIALECTS[folder.name])
    return cases


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="one draft's folder of the suite")
    parser.add_argument("--verbose", action="store_true", help="name what is refused or stopped")
    args = parser.parse_args()
    configure_logs("warning", "console")
    if not (cases := read_cases(args.folder)):
        parser.error(f"{args.folder} has no .json files")
    print(f"{len(cases)} schemas")
    for strict in (False, True):
        counts = Counter()
        leaks = [leak for case in cases for leak in check(case, strict, counts, args.verbose)]
        print("strict:" if strict else "not strict:", dict(sorted(counts.items())))
    for leak in leaks:
        print(f"let through when strict: {leak}")
    return 1 if leaks else 0


if __name__ == "__main__":
    sys.exit(main())
