use std::thread::{self, JoinHandle};

use pmcvm_protocol::message::{Stream, ToGuest};

use super::*;

/// A caller's end, or the guest's.
struct End(UnixStream, Inbox);

impl End {
    fn new() -> (Self, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        (Self(ours, Inbox::default()), theirs)
    }

    fn say<'a>(&mut self, number: u32, message: impl Message<'a>) -> bool {
        let mut frame = Vec::new();
        message.encode(number, &mut frame);
        self.0.write_all(&frame).is_ok()
    }

    /// Gives `None` at the end of the stream.
    fn hear<T>(&mut self, read: impl FnOnce(Frame) -> T) -> Option<T> {
        loop {
            if let Some(frame) = self.1.take().unwrap() {
                return Some(read(frame));
            }
            fill(&mut self.1, &mut self.0).then_some(())?;
        }
    }

    fn is_told(&mut self, message: ToHost) -> bool {
        self.hear(|frame| ToHost::decode(frame) == Some(message)) == Some(true)
    }
}

struct Vm {
    hub: Arc<Hub>,
    guest: End,
    distributing: JoinHandle<Result<bool>>,
}

impl Vm {
    fn start() -> Self {
        let (mut guest, channel) = End::new();
        let hub = Hub::new(channel, Workspace::default(), Storage::default(), None);
        let hub = Arc::new(hub);
        let its = Arc::clone(&hub);
        guest.say(NO_COMMAND, ToHost::Ready);
        let distributing = thread::spawn(move || its.distribute(|| ()));
        Self {
            hub,
            guest,
            distributing,
        }
    }

    fn call(&mut self) -> (End, u32) {
        let ((caller, connection), hub) = (End::new(), Arc::clone(&self.hub));
        thread::spawn(move || hub.serve(&connection, None));
        self.guest.hear(|_the_time| ());
        (caller, self.number_in(ToInit::Open))
    }

    fn number_in(&mut self, message: ToInit) -> u32 {
        let number =
            |frame: Frame| (ToInit::decode(frame) == Some(message)).then_some(frame.command);
        self.guest.hear(number).flatten().unwrap()
    }
}

#[test]
fn messages_go_only_between_a_command_and_its_own_caller() {
    let mut vm = Vm::start();
    let ((mut first, one), (mut second, two)) = (vm.call(), vm.call());
    second.say(one, ToGuest::Signal(9));
    assert_eq!(vm.guest.hear(|frame| frame.command), Some(two));
    for number in [two + 1, two, one] {
        vm.guest.say(number, ToHost::InputTaken(number as usize));
    }
    assert!(first.is_told(ToHost::InputTaken(one as usize)));
    assert!(second.is_told(ToHost::InputTaken(two as usize)));
    drop(first);
    assert_eq!(vm.number_in(ToInit::Hangup), one);

    vm.guest.say(NO_COMMAND, ToHost::Ended(0));
    assert!(vm.distributing.join().unwrap().unwrap());
    assert_eq!(second.hear(|_| ()), None);
}

#[test]
fn a_guest_that_ignores_its_window_ends_the_vm_and_not_its_memory() {
    let mut vm = Vm::start();
    let (_deaf, number) = vm.call();
    let data = ToHost::Data(Stream::Output, &[0; MAX_PAYLOAD]);
    thread::spawn(move || (0..1000).all(|_| vm.guest.say(number, data)));
    let error = vm.distributing.join().unwrap().unwrap_err();
    assert!(error.to_string().contains("nonsense"));
}

#[test]
fn a_warning_reaches_each_caller_and_a_lasting_one_later_callers_too() {
    let mut vm = Vm::start();
    let (mut caller, _) = vm.call();
    for (target, text) in [("pmcvm", "passing"), (logging::LASTING, "lasting")] {
        let mut record = Record::builder();
        let record = record.level(log::Level::Warn).target(target);
        vm.hub.pass_on(&record.args(format_args!("{text}")).build());
        assert!(caller.is_told(ToHost::Notice(2, text.as_bytes())));
    }
    let earlier = ToHost::Notice(2, b"earlier in this VM: lasting");
    assert!(vm.call().0.is_told(earlier));
}
