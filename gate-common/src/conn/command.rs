//! Makes one of Redis's commands wait for its turn, on a connection that is otherwise only counted.

use super::{Action, Conn};
use crate::{admit::Env, origin::ClientId, segment::Segment, slots::Lane};

impl Conn {
    pub fn client(&self) -> ClientId {
        self.origin.client
    }

    /// For bytes that [`Conn::receive`] lets pass. A newcomer has its slot already.
    pub fn hold_command(&mut self, request: &Segment, env: &impl Env) -> Action {
        if !self.opaque || self.is_replica() || request.is_fin() {
            return Action::Pass;
        }
        self.release(env);
        (self.lane, self.expected, self.has_turn) = (Lane::Elastic, request.seq, true);
        Action::Admit
    }

    /// The server has sent bytes. True if the daemon must be woken.
    pub fn end_turn(&mut self, reply: &Segment, env: &impl Env) -> bool {
        // Until the command is in, these are the rest of an earlier reply.
        if !self.has_turn || !reply.ack.is_after(self.expected) {
            return false;
        }
        self.has_turn = false;
        self.release(env)
    }
}
