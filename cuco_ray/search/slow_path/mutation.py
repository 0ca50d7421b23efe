"""From a plan to a candidate: the directive first, then the code."""

from collections.abc import Sequence

from cuco_ray.model.candidate import Candidate
from cuco_ray.model.directive import Directive
from cuco_ray.model.plan import Plan
from cuco_ray.model.source import read_directive
from cuco_ray.model.verdict import Verdict
from cuco_ray.search.protocols import LanguageModel, Prompt, PromptRefused, Reply
from cuco_ray.search.slow_path.declaration import Declaration, read_declaration, schema
from cuco_ray.search.slow_path.edits import ReplyError, apply_reply
from cuco_ray.search.slow_path.fingerprint import fingerprint
from cuco_ray.search.slow_path.operators import OPERATORS
from cuco_ray.search.slow_path.rendering import render
from cuco_ray.search.slow_path.standalone import tampering


async def realise(plan: Plan, llm: LanguageModel | None) -> tuple[Candidate, Verdict | None]:
    """A verdict means that the candidate goes no further. The same plan and replies give the same result.

    ReplyPending and SetupError pass through: the plan is then still to be realised.
    """
    if not plan.needs_llm:
        return _candidate(plan, plan.source, Declaration(idea=plan.task)), None
    if llm is None:
        return _candidate(plan, "", Declaration()), Verdict.error(
            "propose", "no llm", "the run went on without its LLM"
        )

    declared, source, replies = Declaration(), "", list[Reply]()
    try:
        if plan.structured:
            replies.append(await llm.complete(_declaring(plan)))
            declared = read_declaration(replies[0].text)
        replies.append(reply := await llm.complete(_coding(plan, declared)))
        declared = declared if declared.idea else read_declaration(reply.text)
        if reply.truncated:
            raise ReplyError("truncated", "the reply is truncated at the token limit; write less, or use edits")
        source = apply_reply(plan.source, reply.text)
        if plan.standalone and (problem := tampering(plan.source, source)):
            raise ReplyError("check or clock", problem)
        if fingerprint(source) == fingerprint(plan.source):
            raise ReplyError(
                "duplicate", f"a duplicate of its parent, candidate {plan.parent}, but for comments and spacing"
            )
    except ReplyError as error:
        return _candidate(plan, source, declared, replies), Verdict.rejected("propose", error.cause, str(error))
    except PromptRefused as refusal:
        return _candidate(plan, source, declared, replies), Verdict.error("propose", "prompt refused", str(refusal))
    return _candidate(plan, source, declared, replies), None


def _declaring(plan: Plan) -> Prompt:
    messages = _messages(plan, render("declare.md.j2", plan=plan))
    return Prompt("directive", messages, plan.model, plan.temperature, schema(plan), plan.id)


def _coding(plan: Plan, declared: Declaration) -> Prompt:
    messages = _messages(plan, render("answer.md.j2", plan=plan, declared=declared, operator=OPERATORS[plan.operator]))
    return Prompt(plan.operator, messages, plan.model, plan.temperature, None, plan.id)


def _messages(plan: Plan, request: str) -> tuple[dict[str, str], ...]:
    """Both requests of a plan share all but their last lines, so the second hits the server's prefix cache."""
    return {"role": "system", "content": plan.system}, {"role": "user", "content": f"{plan.task}\n{request}"}


def _candidate(plan: Plan, source: str, declared: Declaration, replies: Sequence[Reply] = ()) -> Candidate:
    return Candidate(
        id=plan.id,
        island=plan.island,
        parent=plan.parent,
        mate=plan.mate,
        origin="llm" if plan.needs_llm else "knobs",
        operator=plan.operator,
        model=plan.model,
        directive=_directive(source),
        source=source,
        idea=declared.idea,
        lessons=declared.lessons if plan.wants_lessons else "",
        tokens=sum(reply.prompt_tokens + reply.reply_tokens for reply in replies),
    )


def _directive(source: str) -> Directive | None:
    try:
        return read_directive(source)
    except ValueError:  # the contract check explains it
        return None
