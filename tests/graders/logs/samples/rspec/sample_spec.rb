RSpec.describe "sample" do
  it("passes") {}
  it("fails") { expect(1).to eq 2 }
  xit("skips") {}
  it("says - passed - too early") { expect(1).to eq 2 }
  it("namesake") { expect(1).to eq 2 }
  it("namesake") {}
end
