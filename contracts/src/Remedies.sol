// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import "./Errors.sol";
import "./Events.sol";
import {Lifecycle} from "./Lifecycle.sol";
import {Rules} from "./Rules.sol";
import {Settlement} from "./Settlement.sol";
import "./Types.sol";

/// @title What a ruling changes
/// @dev The loser pays the panel. A winner is made whole and no more. Hiding evidence costs a
/// validator as much as the evidence could have.
library Remedies {
    using Rules for Job;
    using Rules for Party;

    /// @dev For `Appeals`; `Jobs` does not expose it.
    /// @param earners The members of the panel that are due a fee.
    function enforce(Job storage job, uint32 id, Ruling ruling, address[] memory earners) external {
        Appeal storage appeal = job.appeals[id];
        Remedy memory remedy = Remedy(ruling, address(0), 0, 0, false, false, false);
        if (appeal.byClient) _forClient(job, appeal.decision, remedy);
        else _forSeat(job, appeal.decision, remedy);
        Party storage seat = job.parties[appeal.decision.subject];
        remedy.subjectGuilty = seat.isGuilty();
        remedy.subjectBarred = seat.standing == Standing.Barred;
        emit AppealResolved(job.id, job.nextEvent(), id, remedy);

        // The registry is this deployment's own, and these calls to it call nobody.
        // slither-disable-next-line reentrancy-events
        if (remedy.validatorConvicted) _convict(job, remedy.loser);
        if (remedy.loser == address(0)) {
            _spendAppealBond(job, appeal, earners, ruling == Ruling.Upheld);
        } else {
            _returnAppealBond(job, appeal);
            _fine(job, remedy.loser, earners);
        }
        if (!remedy.validatorConvicted || !job.isRunning()) return;
        // A standby that has taken over is not at fault. It stops only if the model is in doubt.
        if (remedy.loser == job.validator) Lifecycle.end(job, EndReason.Overturned, "");
        else if (appeal.byClient) Lifecycle.stop(job, EndReason.Overturned);
    }

    function _forClient(Job storage job, Decision storage decision, Remedy memory remedy) private {
        if (remedy.ruling == Ruling.Upheld || remedy.ruling == Ruling.Dismissed) return;
        Attempt storage attempt = job.attempts[decision.round][decision.attempt];
        if (decision.subject == address(0) || remedy.ruling == Ruling.Restored) {
            (remedy.loser, remedy.validatorConvicted) = (_author(job, decision), true);
            // Every later model descends from this one, so the client pays for none of them.
            Settlement.limitBill(job, remedy.loser, attempt.billBefore);
            if (decision.round == 0) job.parties[job.terms.standby].earned = 0;
            return;
        }
        // The validator is unharmed, since honest sampling can miss a forged segment.
        Party storage seat = job.parties[decision.subject];
        remedy.loser = decision.subject;
        remedy.wageVoided = job.findingOf(decision.subject, attempt.serial).paid;
        seat.earned -= remedy.wageVoided;
        seat.convicted = true;
        if (seat.standing == Standing.Seated && !job.isWorking(seat)) job.vacate(seat);
    }

    /// @dev The burden is the validator's, so the seat also wins if the panel cannot tell.
    function _forSeat(Job storage job, Decision storage decision, Remedy memory remedy) private {
        if (remedy.ruling == Ruling.Upheld) return;
        Party storage seat = job.parties[decision.subject];
        uint32 serial = job.attempts[decision.round][decision.attempt].serial;
        Finding memory finding = job.findingOf(decision.subject, serial);
        remedy.loser = _author(job, decision);
        remedy.wageRestored = finding.wage - finding.paid;
        seat.earned += remedy.wageRestored;
        // The client cannot appeal this wage, so a validator must not be able to award it this way.
        job.parties[remedy.loser].damages += remedy.wageRestored;
        if (finding.verdict != Verdict.Fraud) return;
        remedy.validatorConvicted = remedy.ruling != Ruling.Dismissed;
        seat.accused = false;
        if (seat.isGuilty()) return;
        job.parties[remedy.loser].damages += seat.damages;
        seat.damages = 0;
    }

    function _convict(Job storage job, address validator) private {
        Party storage party = job.parties[validator];
        party.defaulted = true;
        if (party.bond != 0) job.registry.revoke(validator);
    }

    /// @dev Pays the panel out of the loser's bond, as far as that can spare it. The client's
    /// claim comes first, or a validator could empty its bond by losing appeals to its own seats.
    function _fine(Job storage job, address loser, address[] memory earners) private {
        if (earners.length == 0) return;
        uint256 spare = job.spareBond(loser);
        if (job.parties[loser].role == Role.Validator) {
            uint256 nextAttempt = job.isRunning() ? job.roundCost() : 0;
            spare = Math.min(spare, Math.saturatingSub(job.cover(loser), nextAttempt));
        }
        uint96 fee = uint96(Math.min(job.terms.panelFee, spare / earners.length));
        uint96 total = uint96(fee * earners.length);
        job.parties[loser].bond -= total;
        emit PanelPaid(job.id, job.nextEvent(), loser, earners, fee);
        job.registry.distribute(Rules.split(Transfer(loser, 0, total, 0), earners, fee));
    }

    function _returnAppealBond(Job storage job, Appeal storage appeal) private {
        uint96 bond = job.terms.appealBond;
        Transfer memory change = appeal.byClient
            ? Transfer(job.client, 0, 0, bond)
            : Transfer(appeal.decision.subject, bond, 0, 0);
        job.registry.distribute(Rules.only(change));
    }

    /// @dev The panel is paid out of it. The rest is burnt if the appeal was shown to be wrong.
    function _spendAppealBond(
        Job storage job,
        Appeal storage appeal,
        address[] memory earners,
        bool burn
    ) private {
        (uint96 bond, uint96 fee) = (job.terms.appealBond, job.terms.panelFee);
        emit PanelPaid(job.id, job.nextEvent(), address(0), earners, fee);
        if (!appeal.byClient) {
            job.registry.distribute(Rules.only(Transfer(appeal.decision.subject, 0, bond, 0)));
        }
        uint96 rest = bond - uint96(earners.length * fee);
        Transfer memory change = Transfer(burn ? address(0) : job.client, 0, 0, rest);
        job.registry.distribute(Rules.split(change, earners, fee));
    }

    /// @dev The validator that answers for a decision.
    function _author(Job storage job, Decision storage decision) private view returns (address) {
        if (decision.round == 0) return job.validator;
        bool byStandby = job.attempts[decision.round][decision.attempt].byStandby;
        return byStandby ? job.terms.standby : job.terms.validator;
    }
}
