test("passes", () => {});
test("fails", () => expect(1).toBe(2));
test.skip("skips", () => {});
test.todo("is planned");
test("is slow (really)", () => new Promise((done) => setTimeout(done, 30)));
test("prints", () => console.log("✓ never ran"));
describe("first", () => test("namesake", () => expect(1).toBe(2)));
describe("second", () => test("namesake", () => {}));
