use crate::Desk;

#[test]
fn a_mistake_is_named_with_its_remedy_and_the_verbs_own_status() {
    let desk = Desk::new();
    for (arguments, status, words) in [
        ("start dev -- true", 125, "pmcvm exec dev -- COMMAND"),
        ("start vm.vmx", 125, "pmcvm start dev vm.vmx"),
        ("start dev --name other", 125, "leave out --name"),
        ("start dev --publish 80", 125, "such as 8080:80"),
        ("start dev --publish 80:0", 125, "from 1 to 65535"),
        (
            "start dev --publish 8080:80 --net none",
            125,
            "leave one of them out",
        ),
        ("start dev --net bridge", 125, "user"),
        ("exec dev -- true", 125, "dev"),
        ("wait dev", 125, "dev"),
        ("console dev", 2, "dev"),
        ("shutdown dev", 2, "dev"),
    ] {
        desk.run(arguments).exits(status).says(&[words]);
    }
}
