"""What a device refuses of an op, in words."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

Traits = Mapping[str, str]  # of a case, such as its type

_MOST_RULES, _MOST_VALUES = 3, 4
_OFFENDER = r", not (?:type=|\w+\[|\w+$)|: "  # where a type, a layout or another value starts


def rule_in(reason: str) -> str:
    """A gate's reason without the op, the device, the offending value and the why. ggml's gives none."""
    rule = re.sub(r"^\S+ on \S+ | \([^()]*\)$", "", reason)
    return "" if "gives no reason" in rule else re.split(_OFFENDER, rule)[0]


def observed_rules(accepted: Sequence[Traits], refused: Sequence[Traits]) -> list[str]:
    """Values that no accepted case has, those that account for the most refusals first."""
    seen = {trait for traits in accepted for trait in traits.items()}
    rules: list[str] = []
    while refused and len(rules) < _MOST_RULES:
        unseen: defaultdict[str, list[str]] = defaultdict(list)
        for traits in refused:
            for key, value in traits.items():
                if (key, value) not in seen:
                    unseen[key].append(value)
        if not unseen:
            break
        key = max(unseen, key=lambda key: (len(unseen[key]), -len(set(unseen[key]))))
        values = list(dict.fromkeys(unseen[key]))
        more = f" and {len(values) - _MOST_VALUES} more" if len(values) > _MOST_VALUES else ""
        rules.append(f"none with {key}={', '.join(values[:_MOST_VALUES])}{more}")
        refused = [traits for traits in refused if traits.get(key) not in values]
    return [*rules, f"{len(refused)} refused for no stated reason"] if refused else rules
