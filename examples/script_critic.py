"""A complete critic: the model writes one script that tests the task, and the forks decide.

probe-resume run starter --critic examples.script_critic:ScriptCritic --model NAME --out runs/mine
"""

import re
from shlex import quote

from probe_resume import GaveUp, Job, Message, Requirement, Shell, Verdict

REQUEST = """Write a bash script that exits 0 only if this task has been done. It starts in {workdir}.
Reply with the script in one code block.

{statement}"""


class ScriptCritic:
    def __init__(self, job: Job) -> None:
        request = REQUEST.format(workdir=job.workdir, statement=job.statement)
        block = re.search(r"```\w*\n(.*?)```", job.ask([Message(role="user", text=request)]).text, re.DOTALL)
        if not block:
            raise GaveUp("the model wrote no script")
        self.script = block[1]

    def judge(self, candidate: Shell, initial: Shell) -> Verdict:
        command = f"bash -c {quote(self.script)}"
        if initial.run(command, timeout=120).exit_code == 0:
            raise GaveUp("the script passes before any work is done, so it shows nothing")
        result = candidate.run(command, timeout=120)
        if result.exit_code == 0:
            return Verdict(accept=True)
        unmet = Requirement(
            requirement="The task is done.", met=False, evidence=result.output, check=self.script
        )
        return Verdict(accept=False, feedback="A script that tests the task fails.", requirements=(unmet,))
