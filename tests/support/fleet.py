"""Callers that keep a history, and send each request to the next of several replicas."""

from itertools import count, cycle

from tests.support.provider import Say, call
from tests.support.proxies import user

STUCK = call("status", job="42")
_numbers = count()


def system(text):
    return {"role": "system", "content": text}


def progress():
    """A call that no earlier one resembles."""
    return call("read", path=word())


def word():
    return "".join(chr(97 + int(digit)) for digit in str(next(_numbers) * 7919 + 104_729))


class Fleet:
    def __init__(self, proxies, provider):
        self.proxies, self.provider, self.turns = proxies, provider, cycle(proxies)

    @property
    def next(self):
        return next(self.turns)

    def agent(self, task, instructions="You run the shop's back office.", **request):
        return Agent(self, [system(instructions), user(task)], request)

    async def tree(self, conversation):
        return (await self.next.admin(f"conversations/{conversation}"))["threads"]


class Agent:
    def __init__(self, fleet, history, request):
        self.fleet, self.history, self.request = fleet, history, request

    async def step(self, say=None):
        """Sends its history, and adds the reply and a result for each call: a new one, unless it is stuck."""
        say = self.fleet.provider.brain = say or progress()
        answer = await self.fleet.next.chat(self.history, **self.request)
        if answer.status == 200:
            self.history.append(answer.message)
            for each in answer.message.get("tool_calls", ()):
                result = "pending" if say is STUCK else f"It holds {word()} and {word()}."
                self.history.append({"role": "tool", "tool_call_id": each["id"], "content": result})
        return answer

    async def hear(self, text, say=None):
        self.history.append(user(text))
        return await self.step(Say(say) if isinstance(say, str) else say)

    async def run(self, say=None, most=20):
        """Gives the answers up to the first refusal."""
        answers = [await self.step(say)]
        while answers[-1].status == 200 and len(answers) < most:
            answers.append(await self.step(say))
        return answers
