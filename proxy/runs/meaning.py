"""What a result says of its call, as far as its words tell. Exact repeats are found without any of this."""

import re
from typing import Literal

Meaning = Literal[
    "content",
    "done",
    "receipt",  # a sentence in the past tense, which may be a tool's own way to say done
    "pending",
    "nothing",  # there is none, which is no fault
    "miss",  # what it asked for is not there
    "timeout",
    "error",
]
FAILURES = ("nothing", "miss", "timeout", "error")
SHORT = 600  # characters: only a result this short is read whole

_FAILURE = re.compile(
    r"(?:error|exception)s?\b|\b(?:traceback|fail(?:ed|ure|s)?|fatal|invalid|denied|forbidden|unauthori[sz]ed|refused"
    r"|unable|unknown|unavailable|cannot|can't|could(?:n't| not)|doesn't|missing|incorrect|not success\w{0,8}"
    r"|malformed|illegal|unexpected|unsupported|unrecogni[sz]ed|undefined|rejected|aborted|exceeded|expired|blocked"
    r"|terminated|killed|command not found|hook feedback|(?:no|not use an?y?) (?:tool|function|action)"
    r"|erreur|fehler|erro|errore|ошибка)\b"
    r"|错误|錯誤|失败|失敗|异常|无法|無法|无效|エラー|오류|실패"
)
_EXIT_CODE = re.compile(r"(?:exit(?:ed with)?.|return.?)(?:code|status)\W{1,4}([0-9])")
_TIMEOUT = re.compile(r"\btime(?:d )?out\b|超时")
_NOT_FOUND = re.compile(
    r"(?<!command )not ?found|not (?:find|exist)|n't (?:find|exist)|no such (?:file|user|key)"
    r"|\bno (?:\w+ )?(?:result|match)|introuvable|未找到|找不到|不存在|見つかり"
)
# These count only where nothing speaks of success.
_NOTHING = re.compile(
    r"\b(?:not|no|nothing|aucune?|keine?|nicht|não|nessun\w?|не|ничего)\b|没有|沒有|ません|없"
    r"|(?:\A|(?:results|items|hits|matches|documents|data|rows|output)[\"']?: ?)\[\]"
)
_ALL_IS_WELL = re.compile(
    r"\b(?:no|0|without) (?:errors?|output|failures?|failed|issues|problems|warnings|violations|conflicts)"
    r"""|(?:errors?|failed|failures)["']?[:=] ?(?:null|none|false|0|\[\]|"")"""
)
_TALLY = re.compile(r"[0-9] (?:failed|errors?|failures?)|(?:failed|errors|failures)[\"']?[:= ]{1,2}[0-9]")
_PENDING = re.compile(
    r"\b(?<!error )(?<!while )(?<!not )(?:pending|queued|in.progress|processing|waiting|building|starting|running"
    r"|not.(?:yet|ready|finished))\b|进行中|运行中"
)
_DONE = re.compile(
    r"\b(?:success\w{0,8}|succeeded|(?:has|have) been|ok|okay|done|sent|written|wrote|saved|updated|edited|applied"
    r"|created|replaced|patched|modified|inserted|added|deleted|removed|moved|affected)\b"
    r"|成功|完成|完了|已|ました|성공|완료"
)
_PAST_TENSE = re.compile(r"[a-df-z]ed\b")
_NO_OUTPUT = re.compile(r"""(?:\A|output["']?: ?|<output>)\W{0,8}(?:</output>)?\Z|no (?:output|content)""")


def meaning_of(text: str, *, is_flagged: bool = False) -> Meaning:
    """`is_flagged`: the API marks it as an error."""
    is_short = len(text) <= SHORT
    ends = (text if is_short else f"{text[:200]}\n{text[-100:]}").lower()
    exit_code = _EXIT_CODE.search(ends) if "code" in ends or "status" in ends else None
    has_failed = is_flagged or bool(exit_code and exit_code[1] != "0")
    said = _ALL_IS_WELL.sub("", ends)
    # A job at work may count its failures, and a wait for it may time out.
    is_at_work = not has_failed and _PENDING.search(said if is_short else said[-100:])
    if is_at_work and not _FAILURE.search(_TALLY.sub("", said)):
        return "pending"
    if (is_short or has_failed) and _TIMEOUT.search(said):
        return "timeout"
    if is_short and _NOT_FOUND.search(said):
        return "miss"
    if _FAILURE.search(said):
        return "error"
    if has_failed:  # as when grep finds nothing
        return "miss" if is_short and exit_code else "error"
    if is_short and _NOTHING.search(said) and "success" not in said:
        return "nothing"
    if _DONE.search(ends, 0, 200) or _NO_OUTPUT.search(ends):
        return "done"
    return "receipt" if len(text) <= 200 and _PAST_TENSE.search(ends) else "content"
