"""py-evm's instruction loop, with the commonest instructions inlined.

Compiled Solidity is mostly stack shuffling, jumps and arithmetic, on which py-evm
spends several calls each. All the rest, and all that touches state, is left to py-evm.
"""

from functools import lru_cache
from typing import Any

from eth.exceptions import FullStack, Halt, InsufficientStack, InvalidJumpDestination, OutOfGas
from eth.vm import opcode_values as op
from eth.vm.forks.cancun.computation import CancunComputation

_WORD = 2**256 - 1
_SIGN = 2**255
_STACK_LIMIT = 1024

_PUSH, _DUP, _SWAP, _BINARY, _JUMPDEST, _JUMPI, _JUMP = range(7)
_POP, _ISZERO, _MLOAD, _MSTORE, _CALLDATALOAD, _OTHER = range(7, 13)

_BINARIES = {
    op.ADD: lambda a, b: (a + b) & _WORD,
    op.SUB: lambda a, b: (a - b) & _WORD,
    op.MUL: lambda a, b: (a * b) & _WORD,
    op.DIV: lambda a, b: a // b if b else 0,
    op.LT: lambda a, b: 1 if a < b else 0,
    op.GT: lambda a, b: 1 if a > b else 0,
    op.SLT: lambda a, b: 1 if a ^ _SIGN < b ^ _SIGN else 0,
    op.EQ: lambda a, b: 1 if a == b else 0,
    op.AND: int.__and__,
    op.OR: int.__or__,
    op.SHL: lambda a, b: (b << a) & _WORD if a < 256 else 0,
    op.SHR: lambda a, b: b >> a if a < 256 else 0,
}
_SIMPLE = {
    op.JUMPDEST: _JUMPDEST,
    op.JUMPI: _JUMPI,
    op.JUMP: _JUMP,
    op.POP: _POP,
    op.ISZERO: _ISZERO,
    op.MLOAD: _MLOAD,
    op.MSTORE: _MSTORE,
    op.CALLDATALOAD: _CALLDATALOAD,
}

_Instruction = tuple[int, Any, int, int]
"""Kind, operand, gas, and the position of the next instruction."""


class Computation(CancunComputation):
    @classmethod
    def apply_computation(
        cls, state: Any, message: Any, transaction_context: Any, parent_computation: Any = None
    ) -> Any:
        computation: Any = cls(state, message, transaction_context)
        with computation:  # Turns a fault into the computation's error.
            parent = parent_computation
            computation.contracts_created = parent.contracts_created if parent else []
            if message.is_create:
                if parent is None:
                    cls.consume_initcode_gas_cost(computation)
                computation.contracts_created.append(message.storage_address)
            if precompile := computation.precompiles.get(message.code_address):
                precompile(computation)
            else:
                _run(computation)
        return computation


@lru_cache(maxsize=16)
def _decode(code: bytes) -> tuple[dict[int, _Instruction], frozenset[int]]:
    """The instructions by position, and the valid jump destinations."""
    opcodes: Any = CancunComputation.opcodes
    program: dict[int, _Instruction] = {}
    position = 0
    while position < len(code):
        opcode, following = code[position], position + 1
        operand: Any = opcode
        if op.PUSH0 <= opcode <= op.PUSH32:
            size = opcode - op.PUSH0
            kind = _PUSH
            operand = int.from_bytes(code[following : following + size].ljust(size, b"\0"))
            following += size
        elif op.DUP1 <= opcode <= op.DUP16:
            kind, operand = _DUP, op.DUP1 - opcode - 1
        elif op.SWAP1 <= opcode <= op.SWAP16:
            kind, operand = _SWAP, op.SWAP1 - opcode - 2
        elif opcode in _BINARIES:
            kind, operand = _BINARY, _BINARIES[opcode]
        else:
            kind = _SIMPLE.get(opcode, _OTHER)
        gas = 0 if kind == _OTHER else opcodes[opcode].gas_cost
        program[position] = (kind, operand, gas, following)
        position = following
    program[position] = (_OTHER, op.STOP, 0, position + 1)
    return program, frozenset(at for at, found in program.items() if found[0] == _JUMPDEST)


def _run(computation: Any) -> None:
    program, destinations = _decode(computation.msg.code)
    calldata = computation.msg.data_as_bytes
    meter, memory, stack = computation._gas_meter, computation._memory, computation._stack.values
    push, pop = stack.append, stack.pop
    gas, position = meter.gas_remaining, 0
    while True:
        kind, operand, cost, position = program[position]
        gas -= cost
        if gas < 0:
            raise OutOfGas("Out of gas")
        try:
            if kind <= _DUP:
                push(stack[operand] if kind else operand)
                if len(stack) > _STACK_LIMIT:
                    raise FullStack("Stack limit reached")
            elif kind == _SWAP:
                stack[-1], stack[operand] = stack[operand], stack[-1]
            elif kind == _BINARY:
                push(operand(pop(), pop()))
            elif kind == _JUMPDEST:
                pass
            elif kind <= _JUMP:
                target = pop()
                if kind == _JUMP or pop():
                    if target not in destinations:
                        raise InvalidJumpDestination("Invalid jump destination")
                    position = target
            elif kind == _POP:
                pop()
            elif kind == _ISZERO:
                push(0 if pop() else 1)
            elif kind <= _MSTORE:
                start = pop()
                if start + 32 > len(memory._bytes):
                    meter.gas_remaining = gas
                    computation.extend_memory(start, 32)
                    gas = meter.gas_remaining
                if kind == _MLOAD:
                    push(int.from_bytes(memory._bytes[start : start + 32]))
                else:
                    memory._bytes[start : start + 32] = pop().to_bytes(32)
            elif kind == _CALLDATALOAD:
                start = pop()
                push(int.from_bytes(calldata[start : start + 32].ljust(32, b"\0")))
            else:
                meter.gas_remaining, computation.code.program_counter = gas, position
                computation.get_opcode_fn(operand)(computation=computation)
                gas = meter.gas_remaining
                # py-evm leaves some results as bytes, and never more than one.
                if stack and type(stack[-1]) is bytes:
                    stack[-1] = int.from_bytes(stack[-1])
        except IndexError:
            raise InsufficientStack("Too few stack items") from None
        except Halt:
            return
