// Numbers are typed into text fields: a number field reads "0,5" as 5, and rounds a long seed.

import { setText } from "./dom.js";

const INT32_MAX = 2 ** 31 - 1;

const KINDS = {
  temperature: {
    advice: "Temperature must be a number from 0 to 100.",
    pattern: /^(\d+[.,]?\d*|[.,]\d+)$/,
    parse: (text) => Number(text.replace(",", ".")),
    allows: (value) => value <= 100,
  },
  seed: {
    advice: "The seed must be a whole number that fits in 64 bits.",
    pattern: /^-?\d+$/,
    parse: BigInt,
    allows: (value) => value >= -(2n ** 63n) && value < 2n ** 64n,
  },
  maxTokens: {
    advice: "Max tokens must be a whole number above 0, in digits alone.",
    pattern: /^\d+$/,
    parse: (text) => Math.min(Number(text), INT32_MAX),
    allows: (value) => value > 0,
  },
};

// Returns null for an empty field, and undefined for a wrong one. The field's name is its kind.
export function readNumber(input) {
  const kind = KINDS[input.name];
  const text = input.value.trim();
  if (!text) return null;
  const value = kind.pattern.test(text) ? kind.parse(text) : undefined;
  return value !== undefined && kind.allows(value) ? value : undefined;
}

// Mark the wrong fields in `scope`, say what they need, and return the first of them.
export function checkNumbers(scope) {
  const inputs = [...scope.querySelectorAll("input")];
  const wrong = inputs.filter((input) => readNumber(input) === undefined);
  for (const input of inputs) input.setAttribute("aria-invalid", wrong.includes(input));
  setText(scope.querySelector(".advice"), wrong.map((input) => KINDS[input.name].advice).join(" "));
  return wrong[0];
}
