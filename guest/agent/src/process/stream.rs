//! One client's stream of a command's events.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, Interval, MissedTickBehavior, Sleep, interval_at, sleep_until};

use super::messages::{keepalive_event, start_event};
use crate::rpc::{self, Code, Error};

const QUEUED_EVENTS: usize = 4;

#[derive(Clone)]
pub(super) enum Event {
    Data(Bytes),
    End(Bytes),
}

pub(super) type Reader = mpsc::Sender<Event>;

/// Leave to open a stream, and its terms.
pub(super) struct Subscription {
    pub place: OwnedSemaphorePermit,
    pub deadline: Option<Instant>,
    pub keepalive: Option<Duration>,
}

impl Subscription {
    pub(super) fn open(self, pid: u32) -> (Reader, EventStream) {
        let (queue, events) = mpsc::channel(QUEUED_EVENTS);
        let _ = queue.try_send(Event::Data(start_event(pid)));
        let keepalive = self.keepalive.map(|period| {
            let mut ticks = interval_at(Instant::now() + period, period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            ticks
        });
        let stream = EventStream {
            events,
            keepalive,
            deadline: self.deadline.map(|at| Box::pin(sleep_until(at))),
            finished: false,
            _place: self.place,
        };
        (queue, stream)
    }
}

pub(super) struct EventStream {
    events: mpsc::Receiver<Event>,
    keepalive: Option<Interval>,
    deadline: Option<Pin<Box<Sleep>>>,
    finished: bool,
    _place: OwnedSemaphorePermit,
}

impl EventStream {
    fn poll_envelopes(&mut self, context: &mut Context) -> Poll<Bytes> {
        // By the clock as well as the timer: the kill at the same deadline must not win the race.
        let expired = self.deadline.as_mut().is_some_and(|timer| {
            timer.as_mut().poll(context).is_ready() || timer.deadline() <= Instant::now()
        });
        if expired {
            self.events.close();
        }
        let last = match self.events.poll_recv(context) {
            Poll::Ready(Some(Event::Data(envelope))) => return Poll::Ready(envelope),
            Poll::Ready(_) if expired => rpc::end_of_stream(Err(Error::timed_out())),
            Poll::Ready(Some(Event::End(end))) => [end, rpc::end_of_stream(Ok(()))].concat().into(),
            Poll::Ready(None) => rpc::end_of_stream(Err(Error::new(
                Code::Internal,
                "the agent lost track of the command",
            ))),
            Poll::Pending => {
                return match &mut self.keepalive {
                    Some(ticks) => ticks.poll_tick(context).map(|_| keepalive_event()),
                    None => Poll::Pending,
                };
            }
        };
        self.finished = true;
        Poll::Ready(last)
    }
}

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.finished {
            return Poll::Ready(None);
        }
        let envelopes = self.poll_envelopes(context);
        envelopes.map(|bytes| Some(Ok(Frame::data(bytes))))
    }

    fn is_end_stream(&self) -> bool {
        self.finished
    }
}
